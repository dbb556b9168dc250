// This view is a map of the collection, on which alike videos lie together.

/** @import {Item} from "./api.js" */
/** @import {Point} from "./scatter.js" */
import { ensure, get, post, request } from "./api.js";
import { grid, middle, watching } from "./cards.js";
import { box, button, complain, counted, css, element, hint, menu, rgb, swatch } from "./dom.js";
import { change, flush, labels, read } from "./marks.js";
import { saveButtons } from "./saving.js";
import { Scatter, pixel } from "./scatter.js";
import { go, record, state } from "./state.js";

const SHOWN = 48;
const MOST_CORNERS = 60;
const GREY = [150, 150, 150];
/** @type {[number, string, number[]][]} The least standard deviations from the usual video, for each grade. */
const ODDNESS = [[-Infinity, "usual", GREY], [1, "a little odd", [232, 190, 60]], [2, "odd", [232, 113, 10]], [3, "very odd", [200, 30, 60]]];

/** @typedef {{names: string[], colours: number[][], of: (video: number) => number}} Groups */

/** @type {(positions: number[], signal: AbortSignal) => Promise<Item[]>} */
const describe = async (positions, signal) => (await post("describe", positions, signal)).json();

/** @type {(kind: string, rows: Float32Array, signal: AbortSignal) => Promise<Groups>} */
async function groups(kind, rows, signal) {
  if (kind === "oddness") {
    return { names: ODDNESS.map(([, name]) => name), colours: ODDNESS.map(([, , colour]) => colour), of: (n) => ODDNESS.findLastIndex(([least]) => rows[4 * n + 3] >= least) };
  }
  if (kind === "label") {
    /** @type {[{names: string[], of: number[]}, unknown]} */
    const [{ names, of }] = await Promise.all([get("map/labels", signal), read(undefined, signal)]);
    const colours = names.map((name) => (labels().includes(name) ? rgb(labels().indexOf(name)) : GREY));
    return { names: ["no label", ...names], colours: [GREY, ...colours], of: (n) => of[n] + 1 };
  }
  const names = Array.from({ length: rows.reduce((most, value, n) => (n % 4 === 2 ? Math.max(most, value) : most), 1) }, (_, n) => `cluster ${n + 1}`);
  return { names, colours: names.map((_, n) => rgb(n)), of: (n) => rows[4 * n + 2] - 1 };
}

/** @type {(root: HTMLElement, signal: AbortSignal) => Promise<void>} */
export async function show(root, signal) {
  const [job, legend, tip, results] = [box("job"), box("row legend"), box("tile tip"), box("")];
  root.append(job);
  if (!(await ensure("map", job, signal))) return;
  const rows = new Float32Array(await (await request("map", { signal })).arrayBuffer());
  const numbers = (/** @type {string} */ name) => state().get(name)?.split(",").map(Number);
  const colour = menu([["cluster", "Clusters"], ["label", "Labels, marked or predicted"], ["oddness", "Oddness of looks"]], state().get("colour") ?? "cluster", "Colour by");
  const lasso = button("Lasso", () => (lasso.ariaPressed = `${(plot.lassoing = !plot.lassoing)}`), { ariaPressed: "false" });
  let [hovered, hoverTimer, moveTimer] = [-1, 0, 0];

  const plot = new Scatter(rows, numbers("at") ?? [0.5, 0.5, 1], {
    hover(index, [x, y]) {
      Object.assign(tip.style, { left: `${Math.min(x + 14, plot.canvas.clientWidth - 200)}px`, top: `${y > 210 ? y - 200 : y + 14}px` });
      if (index === hovered) return;
      [hovered, tip.hidden] = [index, true];
      clearTimeout(hoverTimer);
      if (index < 0) return;
      hoverTimer = setTimeout(async () => {
        const [item] = await describe([index], signal).catch(() => []);
        if (!item || hovered !== index) return;
        tip.replaceChildren(middle(item), box("name", element("bdi", {}, item.video)));
        tip.hidden = false;
      }, 60);
    },
    click: (index) => (index < 0 ? state().has("lasso") && select({}) : describe([index], signal).then(([item]) => go(watching(item)), complain)),
    lasso: (polygon) => select({ lasso: `${polygon.filter((_, n) => n % Math.ceil(polygon.length / MOST_CORNERS) === 0).flat().map((value) => +value.toFixed(4))}` }),
    moved() {
      clearTimeout(moveTimer);
      moveTimer = setTimeout(() => signal.aborted || record({ at: `${plot.view.map((value) => +value.toFixed(4))}` }), 200);
    },
  });

  /** @param {import("./state.js").Values} values */
  function select(values) {
    record({ lasso: null, group: null, ...values }, true);
    update().catch(complain);
  }

  /** @param {number[]} selected */
  function labelForm(selected) {
    const name = element("input", { placeholder: "A label for all of them", ariaLabel: "A label for all of them", maxLength: 100, required: true });
    const form = element("form", { className: "row" }, name, element("button", {}, "Mark"));
    form.onsubmit = async (event) => {
      event.preventDefault();
      change({ add: (await describe(selected, signal)).map(({ video }) => ({ video, label: name.value, start: null, end: null })) });
      await flush();
      colour.value = "label";
      select({ colour: "label" });
    };
    return form;
  }

  async function update() {
    const { names, colours, of } = await groups(colour.value, rows, signal);
    const [corners, group, all] = [numbers("lasso") ?? [], state().get("group"), Array.from(plot.colours.keys())];
    plot.polygon = corners.flatMap((x, n) => (n % 2 ? [] : [/** @type {Point} */ ([x, corners[n + 1]])]));
    const selected = group === null ? plot.inside() : all.filter((n) => names[of(n)] === group);
    const [full, faint] = [255, selected.length ? 60 : 255].map((alpha) => colours.map((each) => pixel(each, alpha)));
    for (const n of all) plot.colours[n] = faint[of(n)];
    for (const n of selected) plot.colours[n] = full[of(n)];
    plot.draw();
    legend.replaceChildren(...names.slice(0, 60).map((name, n) => {
      const chip = button("", () => select({ group: name === group ? null : name }), { className: "chip", ariaPressed: `${name === group}` });
      chip.append(swatch(css(colours[n])), name);
      return chip;
    }));
    if (colour.value === "oddness") selected.sort((a, b) => rows[4 * b + 3] - rows[4 * a + 3]);
    if (!selected.length) return results.replaceChildren(hint(corners.length || group ? "That holds no video." : "Alike videos lie together. Click a point to watch it. To select, drag with Shift or the lasso, or click a colour."));
    const title = `${counted(selected.length, "video")} selected${selected.length > SHOWN ? `; these are ${SHOWN} of them` : ""}.`;
    const cards = grid(await describe(selected.slice(0, SHOWN), signal));
    results.replaceChildren(element("h2", { id: "status" }, title), box("row", labelForm(selected), ...saveButtons(async () => selected)), cards);
  }

  tip.hidden = true;
  colour.onchange = () => select({ colour: colour.value, lasso: state().get("lasso") });
  const zooms = [button("−", () => plot.zoom(0.5), { ariaLabel: "Zoom out" }), button("+", () => plot.zoom(2), { ariaLabel: "Zoom in" })];
  root.append(box("row", element("label", {}, "Colour by ", colour), lasso, ...zooms), box("map", plot.canvas, tip), legend, results);
  await update();
}
