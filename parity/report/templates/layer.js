// The chosen layer.

const KINDS = { fault: "What shows the fault", own: "Own error", accumulated: "Accumulated error" };

function showLayer(model, node, wanted) {
  const { closeUp = {} } = node;
  const kinds = Object.keys(KINDS).filter((kind) => closeUp[kind]);
  const isTelling = (kind) => kind !== "own" || node.status === "culprit" || (node.status === "agrees" && closeUp.own.error);
  const kind = wanted ?? kinds.find(isTelling) ?? kinds[0];
  const tab = (each) => {
    const choose = () => {
      showLayer(model, node, each);
      $("layer").querySelector("[aria-pressed=true]").focus();
    };
    return make("button", { type: "button", "aria-pressed": each === kind, onclick: choose }, KINDS[each]);
  };
  const reference = node.reference && `In the reference: ${node.reference}`;
  replace(
    $("layer"),
    make(
      "div",
      {},
      make("h3", { class: "path" }, titleOf(node)),
      badge(node),
      make("p", { class: "aside" }, [node.type, reference].filter((text) => text).join(" · ")),
    ),
    node.status === "culprit" && make("p", {}, make("span", { class: "cause" }, node.remark), " ", node.fix),
    make("p", { class: "aside" }, remarkOn(model, node, kind)),
    kinds.length && make("div", { class: "tools", role: "group", "aria-label": "Measurement" }, kinds.map(tab)),
    kind && measurement(closeUp[kind], node[kind], kind),
  );
  for (const empty of $("layer").querySelectorAll("p:empty")) empty.remove();
}

function remarkOn(model, node, kind) {
  if (node.status === "container") return "It holds other cells, and was not called itself.";
  if (node.status === "unpaired") {
    return `Not compared: ${node.remark}. Any effect that it has is checked at the next paired layer.`;
  }
  const isLeftOut = node.own?.isMeasured || node.accumulated?.isMeasured;
  return [
    node.status === "affected" && "Its own code is right. It inherits its error from an earlier layer.",
    node.status === "culprit" && node.own && !node.own.isMeasured && "It has no own error, as where the shapes differ.",
    !kind && !isLeftOut && "None of its numbers could be compared.",
    !kind && isLeftOut &&
      `To stay small, this page has close-ups of ${counted(model.closeUps, "layer")} of this model: the culprits, ` +
      "then those nearest to their limits. The saved results hold the first 10 positions of every layer.",
  ].filter((text) => text).join(" ");
}

function measurement(found, judged, kind) {
  const { detail, shape } = found;
  const fact = (name, value, isOver) =>
    make("div", {}, make("dt", {}, name), make("dd", { class: isOver ? "over" : null }, value));
  const isWrong = judged ? judged.isOver : true;
  const why = kind === "own" && !Number(found.error)
    ? "It adds no error: it is exact, or only hands on what its parts made."
    : "No heat map was saved for this layer. Results keep them for the culprits and the layers nearest to their limits, and older results for none.";
  return [
    detail?.tensor && make("p", { class: "aside" }, `${detail.tensor}:`),
    make(
      "dl",
      { class: "facts" },
      fact("error", scientific(found.error), isWrong && !judged?.isAbsolute),
      judged && fact(judged.isAbsolute ? "max-abs limit" : "limit", figure(judged.limit, 3)),
      fact("max-abs error", scientific(found.maxAbs), isWrong && judged?.isAbsolute),
      fact("largest value", figure(found.scale, 3)),
      fact("shape", listed(shape)),
      fact("worst row", listed(found.rowAt)),
      fact("row error", scientific(found.rowError)),
      fact("cosine", String(found.cosine)),
      found.nonFinite && fact("NaN or ∞", String(found.nonFinite), true),
    ),
    judged?.reason && make("p", { class: "aside" }, `About the limit: ${judged.reason}`),
    detail ? [heatMap(found, isWrong), histograms(detail), worstElements(detail)] : make("p", { class: "aside" }, why),
    firstPositions(found.first),
  ];
}

function figures(title, columns, rows) {
  const line = (tag, cells) => make("tr", {}, cells.map((content) => make(tag, { class: "n" }, content)));
  const table = make("table", {}, make("thead", {}, line("th", columns)), make("tbody", {}, rows.map((row) => line("td", row))));
  return rows.length && make("figure", {}, make("h4", {}, title), make("div", { class: "scroller" }, table));
}

// The port's figure, marked from the first digit that is not the reference's.
function beside(reference, port) {
  const [theirs, ours] = [reference, port].map(digitsOf);
  const first = [...ours].findIndex((digit, n) => digit !== theirs[n]);
  return first < 0 ? ours : [ours.slice(0, first), make("mark", {}, ours.slice(first))];
}

function digitsOf(value) {
  const size = Math.abs(value);
  return size >= 1e-2 && size < 1e7 ? value.toPrecision(7) : scientific(value, 5);
}

function worstElements({ worst, isSample }) {
  const rows = worst.map(([at, reference, port, gap]) => [listed(at), digitsOf(reference), beside(reference, port), scientific(gap)]);
  const title = isSample ? "The worst element, then the worst of the sample" : "The worst elements";
  return figures(title, ["index", "reference", "port", "difference"], rows);
}

function firstPositions([reference, port]) {
  const both = (value, n, channel) => [make("small", {}, digitsOf(value)), beside(value, port[n][channel])];
  const rows = reference.map((row, n) => [String(n), ...row.map((value, channel) => both(value, n, channel))]);
  const channels = (reference[0] ?? []).map((_, channel) => `channel ${channel}`);
  return figures(`The first ${counted(rows.length, "position")}: the reference above the port`, ["", ...channels], rows);
}
