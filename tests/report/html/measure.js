// Runs in a page that holds reports, and leaves what it measured in the page's title.
const channels = (colour) => colour.match(/[\d.]+/g).slice(0, 3).map(Number);
const style = (element) => element.ownerDocument.defaultView.getComputedStyle(element);
const meet = (a, b) =>
  Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1 && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;

function collisions(svg) {
  const frame = svg.getBoundingClientRect();
  const texts = [...svg.querySelectorAll("text")].map((text) => [text.textContent, text.getBoundingClientRect()]);
  return texts.flatMap(([words, box], index) => [
    ...(box.left < frame.left - 1 || box.right > frame.right + 1 ? [`${words} is cut`] : []),
    ...texts.slice(index + 1).filter(([, other]) => meet(box, other)).map(([other]) => `${words} meets ${other}`),
  ]);
}

function measure(root) {
  const report = root.querySelector(".gradtight");
  return {
    background: channels(style(report).backgroundColor),
    ink: channels(style(report).color),
    routes: [...report.querySelectorAll(".route .line")].map((line) => channels(style(line).stroke)),
    collisions: [...report.querySelectorAll("svg")].flatMap(collisions),
    overflow: report.scrollWidth - report.clientWidth,
  };
}

function hostStyles(root) {
  return [...root.querySelectorAll("#host *")].flatMap((element) =>
    ["color", "fill", "font", "margin", "padding", "background", "box-sizing"].map((name) => style(element)[name]),
  );
}

addEventListener("load", () => {
  const cases = [...document.querySelectorAll("[data-case]")];
  const found = Object.fromEntries(cases.map((c) => [c.dataset.case, measure(c.contentDocument ?? c)]));
  const beside = hostStyles(document);
  document.querySelectorAll(".gradtight").forEach((report) => report.remove());
  found.host = [beside, hostStyles(document)];
  document.title = JSON.stringify(found);
});
