// A tensor's heat map and histograms.

const SHADES = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const SPECIAL = { ".": "equal", "-": "hidden or masked", "!": "NaN or ∞" };

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function blend(stops, share) {
  const place = clamp(share, 0, 0.9999) * (stops.length - 1);
  const [from, to] = stops.slice(Math.floor(place));
  const part = (hex, at) => parseInt(hex.slice(at, at + 2), 16);
  const mixed = [1, 3, 5].map((at) => part(from, at) + (part(to, at) - part(from, at)) * (place % 1));
  return `rgb(${mixed.map(Math.round).join()})`;
}

function rowIndex(row, shape) {
  const index = [];
  for (const length of shape.slice(0, -1).reverse()) {
    index.unshift(row % length);
    row = Math.floor(row / length);
  }
  return listed(index);
}

function heatMap({ shape, detail }, isWrong) {
  const { heat, rows, channels, peak, isSample } = detail;
  const used = new Set(heat.join(""));
  const shades = [...heat.join("")].map((mark) => SHADES.indexOf(mark)).filter((shade) => shade >= 0);
  const faintest = clamp(shades.sort((a, b) => a - b)[Math.floor(shades.length * 0.9)] ?? 0, 10, 40);
  const stops = themed(isWrong ? "--warm" : "--cool").split(/\s+/);
  const colours = { ".": themed("--panel"), "-": themed("--line"), "!": themed("--lone") };
  const canvas = make("canvas", {
    width: channels.length * 4,
    height: rows.length * 4,
    style: `height:${clamp(rows.length * 12, 32, 192)}px`,
    role: "img",
    "aria-label": `Heat map of the absolute error, which reaches ${scientific(peak)}. The worst elements are listed below.`,
  });
  const pen = canvas.getContext("2d");
  heat.forEach((line, y) => [...line].forEach((mark, x) => {
    pen.fillStyle = colours[mark] ?? blend(stops, 1 - SHADES.indexOf(mark) / faintest);
    pen.fillRect(4 * x, 4 * y, 4, 4);
    pen.fillStyle = colours["."];
    if (mark === "-" || mark === "!") pen.fillRect(4 * x + 1, 4 * y + 1, mark === "!" ? 2 : 1, mark === "!" ? 2 : 1);
  }));
  const size = (shade) => scientific(peak * 10 ** (-shade / 10));
  const width = shape.length ? shape[shape.length - 1] : 1;
  const height = shape.reduce((a, b) => a * b, 1) / width;
  const isWhole = rows.length === height && channels.length === width;
  const hint = isWhole ? "" : isSample
    ? `A sample: ${rows.length} of ${height} positions, ${channels.length} of ${width} channels.`
    : "Each cell shows the largest error in its block.";
  const reading = make("div", { class: "reading" }, hint);
  canvas.addEventListener("pointerleave", () => replace(reading, hint));
  canvas.addEventListener("pointermove", (event) => {
    const pick = (starts, share) => clamp(Math.floor(share * starts.length), 0, starts.length - 1);
    const y = pick(rows, event.offsetY / canvas.clientHeight);
    const x = pick(channels, event.offsetX / canvas.clientWidth);
    const value = SPECIAL[heat[y][x]] ?? `about ${size(SHADES.indexOf(heat[y][x]))}`;
    const from = isWhole || isSample ? "" : "from ";
    replace(reading, `${from}position ${rowIndex(rows[y], shape)}, channel ${channels[x]}: ${value}`);
  });
  const ends = (kind, ...texts) => make("div", { class: kind }, texts.map((text) => make("span", {}, text)));
  const last = (starts, length) => (isSample ? starts[starts.length - 1] : length - 1);
  const patch = (colour, kind) => make("i", { class: kind, style: `background:${colour}` });
  const positions = [rowIndex(rows[0], shape), "position", rowIndex(last(rows, height), shape)];
  return make(
    "figure",
    {},
    make("h4", {}, "Absolute error by position and channel"),
    make(
      "div",
      { class: "heat" },
      ends("ends upright", ...(rows.length > 3 ? positions : [])),
      canvas,
      make("span"),
      ends("ends", "0", "channel", String(last(channels, width))),
    ),
    make(
      "div",
      { class: "key" },
      peak && [`≤ ${size(faintest)}`, patch(`linear-gradient(90deg,${stops})`, "ramp"), size(0)],
      Object.keys(SPECIAL).filter((mark) => used.has(mark)).map((mark) => [patch(colours[mark]), SPECIAL[mark]]),
    ),
    reading,
  );
}

function histograms({ counts, range: [low, high] }) {
  const [width, height] = [460, 96];
  const most = Math.max(1, ...counts.flat());
  const outline = (side) =>
    `M0,${height}` +
    side.map((count, n) => `V${height - (height - 4) * Math.sqrt(count / most)}H${((n + 1) * width) / side.length}`).join("") +
    `V${height}`;
  const styles = [
    { style: "fill:var(--s0);fill-opacity:0.3" },
    { style: "fill:none;stroke:var(--text);stroke-width:1.4", "vector-effect": "non-scaling-stroke" },
  ];
  const key = (name, n) =>
    make("span", {}, draw("svg", { width: 14, height: 12 }, draw("path", { d: "M1,1h12v10H1z", ...styles[n] })), name);
  const total = counts[0].reduce((a, b) => a + b, 0);
  const frame = { viewBox: `0 0 ${width} ${height}`, width: "100%", height, preserveAspectRatio: "none" };
  const says = `Histograms of both sides, from ${figure(low)} to ${figure(high)}`;
  return make(
    "figure",
    {},
    make("div", { class: "legend" }, make("figcaption", {}, "Distributions"), ["reference", "port"].map(key)),
    draw("svg", { ...frame, role: "img", "aria-label": says }, counts.map((side, n) => draw("path", { d: outline(side), ...styles[n] }))),
    make("div", { class: "ends key" }, [figure(low), `${counted(total, "value")}, square-root scale`, figure(high)].map((text) => make("span", {}, text))),
  );
}
