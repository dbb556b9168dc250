// This shows the view that the URL names, and handles what all views share: links, the header and dropped files.

import { about } from "./api.js";
import * as browse from "./browse.js";
import { byId, problem } from "./dom.js";
import * as duplicates from "./duplicates.js";
import * as map from "./map.js";
import * as label from "./review.js";
import * as search from "./search.js";
import { address, go, state } from "./state.js";
import * as watch from "./watch.js";

const VIEWS = new Map(Object.entries({ search, watch, map, label, duplicates }));
const DOUBLE_CLICK = { milliseconds: 500, pixels: 8 };
let showing = new AbortController();

async function render() {
  showing.abort();
  const { signal } = (showing = new AbortController());
  const [name, root] = [state().get("view") ?? "", document.createElement("main")];
  document.querySelector("main")?.replaceWith(root); // a view that answers late then writes into nothing
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.getAttribute("href") === (name ? `?view=${name}` : "./") ? "page" : null;
  byId("words").value = state().get("q") ?? "";
  document.title = ["tssl", name, state().get("q")].filter(Boolean).join(" · ");
  const scrolled = history.state?.scrolled ?? 0;
  scrollTo(0, 0);
  try {
    await (VIEWS.get(name) ?? browse).show(root, signal);
    if (scrolled && !signal.aborted) scrollTo(0, scrolled);
  } catch (error) {
    if (!signal.aborted) root.append(problem(error));
  }
}

// The second click of a double-click would land on whatever the first has brought up.
let last = { time: -Infinity, x: 0, y: 0 };
let repeated = false;
addEventListener("pointerdown", (event) => {
  const near = Math.hypot(event.clientX - last.x, event.clientY - last.y) < DOUBLE_CLICK.pixels;
  repeated = near && event.timeStamp - last.time < DOUBLE_CLICK.milliseconds;
  if (repeated) event.stopPropagation();
}, true);
addEventListener("mousedown", (event) => repeated && event.preventDefault(), true); // it would take the focus
addEventListener("click", (event) => {
  const target = /** @type {Element} */ (event.target);
  if (repeated && event.detail) return (event.preventDefault(), event.stopPropagation());
  if (target.closest(".card, a")) last = { time: event.timeStamp, x: event.clientX, y: event.clientY };
  const link = target.closest("a");
  if (link?.pathname !== location.pathname || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.href);
}, true);

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (byId("words").value.trim()) go(address({ view: "search", q: byId("words").value.trim() }));
};
byId("choose").onclick = () => byId("file").click();
byId("file").onchange = () => {
  const file = byId("file").files?.[0];
  if (file) search.searchByFile(file);
  byId("file").value = "";
};
// A file that is let go just as it enters an element gets no dragover there.
document.ondragenter = document.ondragover = (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  search.searchByFile(event.dataTransfer.files[0]);
};

history.scrollRestoration = "manual";
addEventListener("popstate", render);
render();
about().then(({ text, report }) => {
  byId("report").hidden = !report;
  if (!text) Object.assign(byId("words"), { placeholder: "Words need --text" });
}, () => {}); // the view says what is wrong
