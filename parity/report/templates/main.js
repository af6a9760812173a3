// Wire the parts to the page.

function startLayers(packed) {
  const models = [];
  let model, chart;
  const tree = new Tree((node) => {
    showLayer(model, node);
    chart.choose(node.depth ?? null);
  });

  function open(index, row) {
    models[index] = models[index] ?? unpack(packed[index]);
    if (model !== models[index]) {
      model = models[index];
      $("model").selectedIndex = index;
      $("depth").hidden = !model.byDepth.length;
      const spec = depthChart(model, (node) => tree.reveal(node));
      if (chart) chart.show(spec);
      else chart = new Chart($("depth"), spec);
      tree.show(model.nodes);
    }
    tree.reveal(model.nodes[row] ?? mostTelling(model));
  }

  $("model").addEventListener("change", (event) => open(event.target.selectedIndex));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
    event.preventDefault();
    $("search").focus();
  });
  open(0);
  return {
    repaint: () => showLayer(model, tree.chosen),
    visit(number, row) {
      const index = packed.findIndex((each) => each.number === number);
      if (index < 0) return;
      open(index, row);
      $("layers").scrollIntoView();
      $("tree").focus({ preventScroll: true });
    },
  };
}

function mostTelling({ nodes, byDepth }) {
  const excess = ({ own }) => Number(own.error) / own.limit || 0;
  const nearest = byDepth.reduce((best, node) => (excess(node) > excess(best) ? node : best), byDepth[0]);
  return nodes.find(FILTERS.culprits) ?? byDepth.find(FILTERS.affected) ?? nearest ?? nodes[0];
}

function follow(hash) {
  const [, number, row] = /^#layer-(\d+)(?:-(\d+))?$/.exec(hash) ?? [];
  if (number) return layers?.visit(Number(number), row);
  const target = hash.startsWith("#check-") && $(hash.slice(1));
  if (!target) return;
  for (let outer = target; outer; outer = outer.parentElement.closest("details")) outer.open = true;
  target.scrollIntoView();
  target.firstElementChild.focus({ preventScroll: true });
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  $("theme").setAttribute("aria-pressed", isDark);
  layers?.repaint();
}

// The selection serves where the clipboard is closed to a page, as it is over plain HTTP.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

let layers = null;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
$("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));

const packed = JSON.parse($("models").textContent);
layers = packed.length ? startLayers(packed) : null;

function plot() {
  for (const data of document.querySelectorAll(".plot > script")) {
    if (!data.closest("details:not([open])")) new Chart(data.parentElement, JSON.parse(data.textContent));
  }
}
plot();
document.addEventListener("toggle", plot, true);

document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (target.closest("a")?.hash === location.hash) follow(location.hash);
});
window.addEventListener("hashchange", () => follow(location.hash));
follow(location.hash);
