// Lines on shared axes. Each has a shape as well as a colour, and a cursor reads them out.

const SHAPES = [
  (r) => `m${-r},0a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0z`,
  (r) => `m${-r},${-r}h${2 * r}v${2 * r}h${-2 * r}z`,
  (r) => `m0,${-1.3 * r}l${1.2 * r},${2.2 * r}h${-2.4 * r}z`,
  (r) => `m0,${-1.4 * r}l${1.4 * r},${1.4 * r}l${-1.4 * r},${1.4 * r}l${-1.4 * r},${-1.4 * r}z`,
  (r) => `m0,${1.3 * r}l${1.2 * r},${-2.2 * r}h${-2.4 * r}z`,
];
const DASHES = ["7 4", "2 3", "10 3 2 3"];
const BAND = 18; // the height kept for what an axis cannot show: zero on a log scale, and NaN

class Chart {
  constructor(host, spec) {
    this.host = host;
    this.svg = draw("svg", {
      tabindex: 0,
      role: "img",
      onpointermove: (event) => this.point(this.nearest(event)),
      onpointerleave: () => this.point(null),
      onblur: () => this.point(null),
      onclick: (event) => this.spec.onPick?.(this.xs[this.nearest(event)]),
      onkeydown: (event) => this.press(event),
    });
    this.reading = make("div", { class: "reading", "aria-live": "polite" });
    this.show(spec);
    whenResized(host, () => this.render());
  }

  show(spec) {
    const counts = [0, 0];
    this.spec = spec;
    this.cursor = this.chosen = null;
    this.series = spec.series.map((each) => {
      const turn = counts[Number(each.isLimit)]++;
      const colour = `var(${each.colour ?? (each.isLimit ? "--muted" : `--s${turn % 8}`)})`;
      const style = each.isLimit ? { dash: DASHES[turn % 3] } : { shape: SHAPES[turn % 5] };
      return { ...each, ...style, colour, y: each.y.map(Number), isShown: true };
    });
    // Two curves often coincide, so the one beneath is wider.
    const curves = this.series.filter((each) => !each.isLimit && !each.isDotted);
    if (curves.length === 2) Object.assign(curves[1], { width: 4, size: 4.2 });
    const xs = new Set(this.series.flatMap((each) => each.x));
    this.xs = [...xs].filter((x) => x > 0 || !spec.logX).sort((a, b) => a - b);
    this.svg.setAttribute("aria-label", `${spec.title}. The arrow keys read out its points.`);
    const legend = this.series.filter((each) => each.x.length).map((each) => this.key(each));
    const caption = make("figcaption", {}, spec.title);
    replace(this.host, make("div", { class: "legend" }, caption, legend), this.svg, this.reading);
    this.render();
  }

  key(series) {
    const toggle = (event) => {
      series.isShown = !series.isShown;
      event.currentTarget.setAttribute("aria-pressed", series.isShown);
      this.render();
    };
    const dots = series.shape ? `M12,6${series.shape(3)}` : "";
    const sample = draw("svg", { width: 24, height: 12 }, strokes(series, "M0,6H24", dots));
    return make("button", { type: "button", "aria-pressed": true, onclick: toggle }, sample, series.name);
  }

  render() {
    const { spec, svg } = this;
    svg.setAttribute("width", "100%");
    svg.setAttribute("height", spec.height ?? 240);
    const width = svg.getBoundingClientRect().width;
    if (!width) return;
    const shown = this.series.filter((each) => each.isShown);
    const ys = shown.flatMap((each) => each.y);
    const box = { left: 68, right: width - 10, top: spec.marks.length ? 20 : 8 };
    box.bottom = (spec.height ?? 240) - 36;
    const isOdd = (y) => !Number.isFinite(y);
    const isZero = (y) => spec.logY && y <= 0;
    const [top, bottom] = [box.top + BAND * ys.some(isOdd), box.bottom - BAND * ys.some(isZero)];
    const marked = spec.marks.map(([x]) => x);
    const across = makeScale([...this.xs, ...marked], spec.logX, box.left, box.right, width / 90);
    const up = makeScale(ys, spec.logY, bottom, top, 8);
    const height = (y) => (isOdd(y) ? box.top + 4 : isZero(y) ? box.bottom - 5 : up.at(y));
    const yTicks = [...up.ticks, ...(ys.some(isOdd) ? [NaN] : []), ...(ys.some(isZero) ? [0] : [])];
    const xTicks = spec.logX && this.xs.length <= width / 60 ? this.xs : across.ticks;
    const isSmall = spec.logY && up.ticks.some((y) => y < 1e-3);
    const spell = (y) => (isSmall ? scientific(y, 2).replace(/\.?0+e/, "e") : figure(y, 5));
    this.across = across.at;
    const line = (kind) => draw("line", { class: kind, y1: box.top, y2: box.bottom });
    this.lines = { chosen: line("chosen"), cursor: line("cursor") };
    replace(
      svg,
      yTicks.map((y) => [
        draw("path", { class: "grid", d: `M${box.left},${height(y)}H${box.right}` }),
        label(box.left - 6, height(y) + 4, "end", isOdd(y) ? "NaN, ∞" : spell(y)),
      ]),
      xTicks.map((x) => label(across.at(x), box.bottom + 15, "middle", figure(x, 6))),
      draw("path", { class: "axis", d: `M${box.left},${box.top}V${box.bottom}H${box.right}` }),
      label((box.left + box.right) / 2, box.bottom + 31, "middle", spec.xLabel),
      label(-(box.top + box.bottom) / 2, 11, "middle", spec.yLabel, { transform: "rotate(-90)" }),
      Object.values(this.lines),
      this.marks(box),
      [...shown.filter((each) => !each.isSilent).reverse(), ...shown.filter((each) => each.isSilent)]
        .map((each) => this.trace(each, height, box)),
    );
    this.choose(this.chosen);
    this.point(this.cursor);
  }

  marks(box) {
    let [free, last] = [0, -Infinity];
    const placed = this.spec.marks.map(([x, text]) => [this.across(x), text]);
    return placed.filter(([x]) => Number.isFinite(x)).sort((a, b) => a[0] - b[0]).map(([x, text]) => {
      if (x - last < 4) return null;
      const short = text.length > 40 ? `…${text.slice(-39)}` : text;
      const length = short.length * 6.4;
      const start = clamp(x - length / 2, 0, box.right - length);
      const fits = start >= free;
      [free, last] = [fits ? start + length + 10 : free, x];
      return [
        draw("line", { class: "mark", x1: x, x2: x, y1: box.top - 4, y2: box.bottom }),
        fits && label(start + length / 2, box.top - 8, "middle", short, { class: "mark" }),
      ];
    });
  }

  trace(series, height, box) {
    const points = series.x
      .map((x, n) => [this.across(x), height(series.y[n]), series.y[n]])
      .filter(([x]) => Number.isFinite(x));
    const spelt = ([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`;
    let line = points.map((point, n) => (n ? "L" : "M") + spelt(point)).join("");
    if (series.isLimit && points.length && points.every(([, y]) => y === points[0][1])) {
      line = `M${box.left},${points[0][1]}H${box.right}`;
    } else if (series.isStepped) {
      const edge = (n) => (n ? `H${(points[n - 1][0] + points[n][0]) / 2}V` : `M${box.left},`);
      line = points.map(([, y], n) => edge(n) + y.toFixed(1)).join("") + (line && `H${box.right}`);
    }
    const room = (box.right - box.left) / points.length;
    const every = series.isDotted || room > 12 ? 1 : Math.ceil(48 / room);
    const dotted = points.filter(([, , y], n) => n % every === 0 || !Number.isFinite(y));
    const shape = series.shape?.(series.size ?? (series.isDotted ? clamp(room / 2, 1.2, 3) : 2.8));
    const dots = shape ? [...new Set(dotted.map(([x, y]) => spelt([Math.round(x), Math.round(y)])))] : [];
    return strokes(series, line, dots.map((place) => `M${place}${shape}`).join(""));
  }

  nearest(event) {
    const x = event.clientX - this.svg.getBoundingClientRect().left;
    const gap = (n) => Math.abs(this.across(this.xs[n]) - x);
    return this.xs.reduce((best, _, n) => (best === null || gap(n) < gap(best) ? n : best), null);
  }

  press(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!this.xs.length || !(step || event.key === "Enter")) return;
    event.preventDefault();
    this.point(clamp((this.cursor ?? this.xs.indexOf(this.chosen)) + (step ?? 0), 0, this.xs.length - 1));
    if (!step) this.spec.onPick?.(this.xs[this.cursor]);
  }

  choose(x) {
    this.chosen = x;
    this.stand("chosen", x);
  }

  point(index) {
    const x = index === null ? null : this.xs[index];
    this.cursor = index;
    this.stand("cursor", x);
    const values = this.series
      .filter((each) => each.isShown && !each.isSilent && each.x.includes(x))
      .map((each) => `${each.name} ${figure(each.y[each.x.indexOf(x)])}`);
    const place = () => this.spec.describe?.(x) ?? `${this.spec.xLabel} ${figure(x, 6)}`;
    this.reading.textContent = x === null ? (this.spec.hint ?? "") : `${place()}: ${values.join(" · ")}`;
  }

  stand(kind, x) {
    if (!this.lines) return;
    const place = x === null ? -10 : this.across(x);
    fill(this.lines[kind], { x1: place, x2: place }, []);
  }
}

const label = (x, y, anchor, text, more = {}) =>
  draw("text", { x, y, "text-anchor": anchor, ...more }, text);

function strokes(series, line, dots) {
  const stroke = { fill: "none", style: `stroke:${series.colour}`, "stroke-dasharray": series.dash };
  return [
    !series.isDotted && draw("path", { d: line, "stroke-width": series.width ?? (series.isLimit ? 1.2 : 1.7), ...stroke }),
    dots && draw("path", { d: dots, style: `fill:${series.colour}` }),
  ];
}
