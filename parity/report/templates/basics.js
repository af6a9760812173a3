// Every text reaches the page as a text node, through `make`.

const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(2).filter((child) => child);
const make = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const draw = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const replace = (node, ...children) => node.replaceChildren(...present(children));

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const listed = (index) => `[${index.join(", ")}]`;

function scientific(value, digits = 1) {
  const number = Number(value);
  if (!Number.isFinite(number)) return String(number).replace("Infinity", "∞");
  return number ? number.toExponential(digits).replace(/e([-+])(\d)$/, "e$10$2") : "0";
}

function figure(value, digits = 4) {
  const size = Math.abs(Number(value));
  if (!(size >= 1e-3 && size < 1e6)) return scientific(value, digits - 1).replace(/\.?0+e/, "e");
  return String(Number(Number(value).toPrecision(Math.max(digits, Math.ceil(Math.log10(size))))));
}

function whenResized(node, redraw) {
  let width = node.clientWidth;
  new ResizeObserver(() => {
    if (node.clientWidth && node.clientWidth !== width) requestAnimationFrame(redraw);
    width = node.clientWidth;
  }).observe(node);
}
