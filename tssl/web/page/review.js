// This view fits a model to the marks, and lists its suggestions with the least certain first.

/** @import {Item} from "./api.js" */
import { follow, get, post } from "./api.js";
import { SCALES, grid, watching } from "./cards.js";
import { box, button, counted, element, hint, problem, swatch } from "./dom.js";
import { change, colourOf, events, flush, labels, read, step } from "./marks.js";
import { record, state } from "./state.js";

/** @type {(root: HTMLElement, signal: AbortSignal) => Promise<void>} */
export async function show(root, signal) {
  const [summary, job, results] = [box(""), box("job"), box("")];
  const background = element("input", { type: "checkbox", checked: state().has("background") });
  const fitting = button("Fit and suggest", () => fit().catch(failed), { className: "primary" });
  const failed = (/** @type {unknown} */ error) => job.replaceChildren(problem(error));

  /** @param {Item} item */
  function actions({ video, label = "", start, end }) {
    const mark = (/** @type {string} */ label) => change({ add: [{ video, label, start: start ?? null, end: end ?? null }] });
    const others = labels().filter((other) => other !== label).map((other) => element("option", { value: other }, other));
    const correction = element("select", { ariaLabel: "Correct it" }, element("option", { value: "" }, "Correct…"), ...others);
    correction.onchange = () => mark(correction.value);
    return [button("Accept", () => mark(label)), correction];
  }

  async function list() {
    const table = await read(undefined, signal);
    const count = table.labels.reduce((sum, [, count]) => sum + count, 0);
    const chips = table.labels.map(([name, count]) => box("chip", swatch(colourOf(name)), `${name}: ${count}`));
    const none = ["There is no mark yet. ", element("a", { href: "./" }, "Open a video"), `, add two or more labels, and mark a few examples of each. They go into ${table.table}.`];
    summary.replaceChildren(element("p", {}, ...(count ? [`${table.table} has ${counted(count, "mark")} on ${counted(table.videos, "video")}.`] : none)), box("row", ...chips));
    /** @type {Item[]} */
    const items = await get("suggestions?limit=48", signal);
    const all = element("a", { href: "api/predictions", download: "predictions.csv" }, "Download all predictions");
    const how = hint("Click one to review them by keyboard: Enter accepts, a label's key corrects, and ↓ skips. Then fit again. ", all);
    const cards = () => grid(items, { scale: SCALES.certainty, link: (item) => watching(item, { suggested: item.label }), actions });
    results.replaceChildren(...(items.length ? [element("h2", { id: "status", tabIndex: -1 }, "Suggestions, the least certain first"), how, cards()] : []));
  }

  async function fit(start = true) {
    await flush();
    if (start) await post(`jobs/fit?background=${background.checked}`);
    fitting.disabled = true;
    const done = await follow("fit", job, signal).finally(() => (fitting.disabled = false));
    if (done && start) await list().then(() => results.querySelector("h2")?.focus({ preventScroll: true }));
    else if (done) await list();
  }

  background.onchange = () => record({ background: background.checked ? "true" : null });
  events.addEventListener("saved", () => list().catch(failed), { signal });
  const option = element("label", {}, background, " I have marked every occurrence, so the rest of those videos is background");
  root.append(element("h1", {}, "Label"), summary, box("row", fitting, button("Undo", () => step("undo")), option), job, results);
  const now = state().has("fit");
  record({ fit: null }); // so that a reload does not fit again
  await list();
  if (now || (await get("jobs/fit", signal)).state !== "done") await fit(now);
}
