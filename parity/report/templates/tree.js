// The tree of layers. Only the rows in view exist in the page.

const ROW = 36;
const MOST_UNFOLDED = 80;

class Tree {
  constructor(onChoose) {
    Object.assign(this, { onChoose, host: $("tree"), body: $("rows"), search: $("search") });
    this.buttons = [...$("filters").children];
    this.host.addEventListener("scroll", () => this.render());
    this.host.addEventListener("keydown", (event) => this.press(event));
    this.search.addEventListener("input", () => this.narrow(this.filter));
    this.search.addEventListener("keydown", (event) => {
      if (!["Enter", "ArrowDown"].includes(event.key)) return;
      event.preventDefault();
      this.host.focus();
    });
    for (const button of this.buttons) {
      button.addEventListener("click", () => this.narrow(button.dataset.filter));
    }
    $("unfold").addEventListener("click", () => this.foldAll(() => true));
    $("fold").addEventListener("click", () => this.foldAll((node) => !node.parent));
    window.addEventListener("resize", () => this.render());
  }

  show(nodes) {
    Object.assign(this, { nodes, chosen: null });
    for (const button of this.buttons) {
      const count = nodes.filter(FILTERS[button.dataset.filter]).length;
      button.lastChild.textContent = count.toLocaleString("en");
      button.disabled = !count;
    }
    for (const node of nodes) node.isOpen = node.level < 2 || nodes.length <= MOST_UNFOLDED;
    for (const node of nodes.filter(FILTERS.culprits).slice(0, 20)) this.unfoldTo(node);
    this.search.value = "";
    this.narrow("all");
  }

  // Keep the rows that match, and those around them. They fold apart from the whole tree.
  narrow(filter) {
    const words = this.search.value.toLowerCase().split(/\s+/).filter((word) => word);
    this.filter = filter;
    this.isNarrowed = filter !== "all" || words.length > 0;
    for (const node of this.nodes) {
      const text = words.length ? [node.path, node.reference, node.type, node.remark].join(" ").toLowerCase() : "";
      node.isMatch = !this.isNarrowed || (FILTERS[filter](node) && words.every((word) => text.includes(word)));
      node.isKept = node.isMatch;
      node.isOpenNarrowed = true;
      for (let outer = node.parent; node.isMatch && outer && !outer.isKept; outer = outer.parent) {
        outer.isKept = true;
      }
    }
    for (const button of this.buttons) button.setAttribute("aria-pressed", button.dataset.filter === filter);
    const matches = this.nodes.filter((node) => node.isMatch);
    $("matches").textContent = this.isNarrowed ? `${counted(matches.length, "layer")} found` : "";
    this.list();
    if (this.isNarrowed && matches.length && !this.chosen?.isMatch) this.choose(matches[0]);
    else this.scrollTo(this.chosen, true);
  }

  get openness() {
    return this.isNarrowed ? "isOpenNarrowed" : "isOpen";
  }

  unfoldTo(node) {
    for (const outer of ancestors(node)) outer.isOpen = outer.isOpenNarrowed = true;
  }

  foldAll(isOpen) {
    for (const node of this.nodes) node[this.openness] = isOpen(node);
    this.list();
    this.scrollTo(this.chosen, true);
  }

  toggle(node) {
    node[this.openness] = !node[this.openness];
    this.list();
  }

  list() {
    const { openness } = this;
    this.listed = this.nodes.filter((node) => {
      node.isListed = node.isKept && (!node.parent || (node.parent.isListed && node.parent[openness]));
      return node.isListed;
    });
    this.body.style.height = `${this.listed.length * ROW}px`;
    this.host.setAttribute("aria-rowcount", this.listed.length + 1);
    const shown = this.chosen && [this.chosen, ...ancestors(this.chosen)].find((node) => node.isListed);
    if (shown && shown !== this.chosen && this.chosen.isKept) this.choose(shown);
    this.render();
  }

  reveal(node) {
    if (!node.isKept) {
      this.search.value = "";
      this.narrow("all");
    }
    this.choose(node, true);
  }

  choose(node, isCentred = false) {
    this.chosen = node;
    this.unfoldTo(node);
    if (!node.isListed) this.list();
    this.scrollTo(node, isCentred);
    this.onChoose(node);
  }

  scrollTo(node, isCentred) {
    const { host } = this;
    const top = Math.max(0, this.listed.indexOf(node)) * ROW;
    const room = host.clientHeight - 2 * ROW;
    const isInView = top >= host.scrollTop && top <= host.scrollTop + room;
    if (!isInView) host.scrollTop = isCentred ? top - room / 2 : clamp(host.scrollTop, top - room, top);
    this.render();
  }

  press(event) {
    const { chosen, listed } = this;
    if (!listed.length || event.altKey || event.ctrlKey || event.metaKey) return;
    const move = (by) => this.choose(listed[clamp(listed.indexOf(chosen) + by, 0, listed.length - 1)]);
    const page = Math.max(1, Math.floor(this.host.clientHeight / ROW) - 2);
    const folds = chosen.children.some((child) => child.isKept);
    const isOpen = folds && chosen[this.openness];
    const action = {
      ArrowDown: () => move(1),
      ArrowUp: () => move(-1),
      PageDown: () => move(page),
      PageUp: () => move(-page),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      ArrowRight: () => (isOpen ? move(1) : folds && this.toggle(chosen)),
      ArrowLeft: () => (isOpen ? this.toggle(chosen) : chosen.parent && this.choose(chosen.parent)),
      Enter: () => folds && this.toggle(chosen),
      " ": () => folds && this.toggle(chosen),
      n: () => this.nextCulprit(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  nextCulprit() {
    const culprits = this.nodes.filter(FILTERS.culprits);
    if (culprits.length) this.reveal(culprits.find((node) => node.index > this.chosen.index) ?? culprits[0]);
  }

  render() {
    const first = Math.max(0, Math.floor(this.host.scrollTop / ROW) - 5);
    const inView = this.listed.slice(first, first + Math.ceil(window.innerHeight / ROW) + 10);
    replace(this.body, inView.map((node, n) => this.row(node, first + n)));
    if (inView.includes(this.chosen)) this.host.setAttribute("aria-activedescendant", `row-${this.chosen.index}`);
    else this.host.removeAttribute("aria-activedescendant");
  }

  row(node, position) {
    const folds = node.children.some((child) => child.isKept);
    const isOpen = node[this.openness];
    const click = (event) => {
      if (folds && (event.detail > 1 || event.target.matches(".twist"))) this.toggle(node);
      this.choose(node);
    };
    const attributes = {
      id: `row-${node.index}`,
      class: `row ${node.status}${node.isMatch ? "" : " context"}`,
      role: "row",
      style: `top:${position * ROW}px`,
      "aria-rowindex": position + 2,
      "aria-level": node.level + 1,
      "aria-expanded": folds ? isOpen : null,
      "aria-selected": node === this.chosen,
      onclick: click,
    };
    return make("div", attributes, placeCell(node, folds && !isOpen), figureCells(node));
  }
}

const cell = (attributes, ...children) => make("div", { role: "gridcell", ...attributes }, ...children);
const badge = (node) => node.status !== "container" && make("span", { class: `badge ${node.status}` }, node.status);

function counterpart(node) {
  if (node.status === "unpaired") return `only in the ${node.isTheirs ? "reference" : "port"}`;
  return node.reference || (node.own && !node.parent ? "(top level)" : "");
}

function placeCell(node, isFolded) {
  const { culprit, unpaired } = node.inside;
  const other = counterpart(node);
  return cell(
    { class: "place", style: `padding-left:${Math.min(node.level, 12) * 12}px`, title: `${titleOf(node)}\n${other}` },
    make("span", { class: "twist" }),
    make(
      "div",
      {},
      make("span", { class: "name" }, node.name),
      make("span", { class: "muted" }, ` ${node.type}`, node.call && ` · call ${node.call + 1}`),
      isFolded && culprit && make("span", { class: "inside" }, `✕ ${culprit} inside`),
      isFolded && unpaired && make("span", { class: "inside lone" }, `? ${unpaired} inside`),
      other && make("small", {}, other),
    ),
  );
}

function figureCells(node) {
  const { own, accumulated } = node;
  const pair = (first, second, isOver) =>
    cell({ class: "n" }, make("span", { class: isOver ? "over" : null }, first), make("small", {}, second));
  const spell = (value) => (value === undefined ? "–" : scientific(value));
  if (!own) return [cell({}, badge(node))];
  // Of its output, or for a culprit of the tensor that is wrong.
  const { moments } = own.isMeasured && (node.status === "culprit" || !accumulated.isMeasured) ? own : accumulated;
  const [theirMean, mean, theirVariance, variance] = moments.map((value) => scientific(value, 4));
  const judged = ({ error, limit, isAbsolute, isOver }) =>
    pair(spell(error), `${isAbsolute ? "abs " : ""}${figure(limit, 2)}`, isOver);
  return [
    cell({}, badge(node)),
    judged(own),
    judged(accumulated),
    pair(spell(own.maxAbs), spell(accumulated.maxAbs)),
    pair(mean, theirMean),
    pair(variance, theirVariance),
  ];
}
