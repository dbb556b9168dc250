// This view lists the videos, and filters them by name.

/** @import {Item} from "./api.js" */
import { get } from "./api.js";
import { grid } from "./cards.js";
import { box, button, counted, element, hint, problem } from "./dom.js";
import { saveButtons } from "./saving.js";
import { record, state } from "./state.js";

const PAGE = 48;

/** @type {(root: HTMLElement, signal: AbortSignal) => Promise<void>} */
export async function show(root, signal) {
  const filter = element("input", { type: "search", placeholder: "Filter by name", ariaLabel: "Filter by name", value: state().get("filter") ?? "" });
  const [status, results] = [element("p", { id: "status", role: "status" }), box("")];
  const route = (/** @type {string} */ more) => `videos?${new URLSearchParams({ text: filter.value })}&${more}`;
  let asking = new AbortController();

  async function list() {
    asking.abort();
    asking = new AbortController();
    const offset = Number(state().get("from"));
    /** @type {{total: number, videos: Item[]}} */
    const { total, videos } = await get(route(`offset=${offset}&limit=${PAGE}`), AbortSignal.any([signal, asking.signal]));
    const turn = (/** @type {number} */ by) => () => (record({ from: Math.max(0, offset + by) || null }, true), scrollTo(0, 0), update());
    const part = total > PAGE ? `, of which these are ${offset + 1} to ${offset + videos.length}` : "";
    status.textContent = total ? `${counted(total, "video")}${part}. Click one to watch it, or drop a video or an image here to search with it.` : "";
    const turns = [button("Previous", turn(-PAGE), { disabled: !offset }), button("Next", turn(PAGE), { disabled: offset + PAGE >= total })];
    const empty = hint(`No video has “${filter.value.trim()}” in its name. `, button("Show all", () => ((filter.value = ""), filtered())));
    results.replaceChildren(...(total ? [grid(videos), box("row centred", ...(total > PAGE ? turns : []))] : [empty]));
  }
  const update = () => list().catch((error) => error.name === "AbortError" || results.replaceChildren(problem(error)));
  const filtered = () => (record({ filter: filter.value.trim() || null, from: null }), update());

  filter.oninput = filtered;
  root.append(box("row", filter, ...saveButtons(async () => (await get(route("positions=true"))).positions)), status, results);
  await update();
}
