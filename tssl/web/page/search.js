// This view shows a search: what was asked, its options, and the hits.

/** @import {About, Item} from "./api.js" */
import { about, get, request } from "./api.js";
import { SCALES, grid, picture, preview, watching } from "./cards.js";
import { box, button, clock, counted, element, hint, notice, problem } from "./dom.js";
import { saveButtons } from "./saving.js";
import { address, currentSearch, go, record, safe, searchParameters, state } from "./state.js";

const HITS = 24;
const LONG_SECONDS = 20;
const UPLOAD_SECONDS = 120;

/** Send a file once, and search by the name under which the server keeps it. @param {File} file */
export async function searchByFile(file) {
  notice("upload", `Sending ${file.name}…`);
  try {
    const stored = await (await request(`uploads?${new URLSearchParams({ name: file.name })}`, { method: "POST", body: file })).json();
    go(address({ view: "search", upload: stored.upload, name: file.name, length: stored.duration }));
  } catch (error) {
    go(address({ view: "search" }));
    document.querySelector("main")?.replaceChildren(problem(error));
  } finally {
    notice("upload");
  }
}

/** Read an example of the URL, which is KEY or START,END,KEY. @param {string} value */
function example(value) {
  const [, start, end, key] = /^(?:([\d.]+),([\d.]+),)?(.*)$/s.exec(value) ?? [];
  return { key: safe(key), start: start ? +start : undefined, end: end ? +end : undefined };
}

/** @param {string} key */
function nameOf(key) {
  try {
    return decodeURIComponent(key);
  } catch {
    return key; // its bytes are no UTF-8
  }
}

/** Moments are the default wherever the query could be a part of a video. @type {(now: URLSearchParams, index: About) => boolean} */
function findsMoments(now, index) {
  if (!index.window) return false;
  if (now.has("video") && (now.get("start") || now.get("end"))) return true;
  if (now.has("moments")) return now.get("moments") === "true";
  if (now.has("upload")) return index.longest > Number(now.get("length")) + 2 * index.window;
  return now.has("q") && index.longest >= LONG_SECONDS;
}

/** @type {(now: URLSearchParams, change: (values: import("./state.js").Values) => void) => HTMLElement[]} */
function asked(now, change) {
  const [start, end] = [Number(now.get("start")), Number(now.get("end")) || undefined];
  const tiles = now.has("q") ? [box("tile words", element("q", {}, `${now.get("q")}`))] : [];
  if (now.has("upload") || now.has("video")) {
    const source = now.has("upload") ? `upload=${safe(`${now.get("upload")}`)}` : `video=${safe(`${now.get("video")}`)}`;
    const frame = picture(source, start);
    if (now.get("length") !== "0") frame.append(preview(source, start, end));
    const range = start || end ? `${clock(start)} to ${end ? clock(end) : "the end"}` : "The query";
    tiles.push(box("tile", frame, box("name", element("bdi", {}, now.get("name") ?? nameOf(`${now.get("video")}`))), box("facts", range)));
  }
  for (const [side, text] of [["like", "More like this"], ["not", "Not this"]]) {
    for (const value of now.getAll(side)) {
      const { key, start = 0, end = start + 1 } = example(value);
      const remove = button("×", () => change({ [side]: now.getAll(side).filter((other) => other !== value) }), { ariaLabel: `Remove ${nameOf(key)}` });
      tiles.push(box(`tile small ${side}`, picture(`video=${key}`, (start + end) / 2), box("facts row", text, remove)));
    }
  }
  return tiles;
}

/** @type {(now: URLSearchParams, hits: Item[], moments: boolean) => string} */
function summary(now, hits, moments) {
  const found = counted(hits.length, moments ? "moment" : "video");
  if (!hits.length) return "There is nothing else to compare it with.";
  if (!now.has("q")) return `The ${found} most like it. 100 is the same, and under 15 is unrelated.`;
  if (hits.some((hit) => (hit.score ?? 0) >= 0.5)) return `The best ${found}. 50 or more is a match.`;
  return `Nothing here matches those words. These are the nearest ${found}.`;
}

/** @type {(root: HTMLElement, signal: AbortSignal) => Promise<void>} */
export async function show(root, signal) {
  if (!searchParameters()) return root.append(hint("Type words above, choose a file, or press “Find similar” under a video."));
  const [index, first] = [await about(), state()];
  const still = first.get("length") === "0";
  const motion = element("input", { id: "motion", type: "range", min: "0", max: "1", step: "0.01", ariaLabel: "Share of motion", disabled: still });
  const moments = element("input", { id: "moments", type: "checkbox", disabled: !index.window });
  const times = ["start", "end"].map((id) => element("input", { id, type: "number", min: "0", step: "any", placeholder: id, ariaLabel: id, value: first.get(id) ?? "" }));
  const [share, cut, tiles, results] = [element("output"), hint(), box("tiles"), box("")];
  const status = element("h2", { id: "status", tabIndex: -1 });
  const controls = box("controls", element("label", {}, "Appearance ", motion, " Motion ", share), element("label", {}, moments, " Find moments, not whole videos"));
  if (still) controls.append(hint("An image has no motion, so it is matched by its appearance alone."));
  else if (first.has("upload") || (first.has("video") && index.window)) controls.append(element("div", {}, "From ", times[0], " to ", times[1], " seconds"), cut);
  motion.value = still ? "0" : (first.get("motion") ?? `${index.motion}`);
  let asking = new AbortController();
  let shown = "";

  /** @param {import("./state.js").Values} values */
  function change(values, focus = true) {
    record(values, true);
    search(focus);
  }

  /** @param {Item} hit */
  function refinements(hit) {
    const value = hit.end === undefined ? hit.key : `${hit.start},${hit.end},${hit.key}`;
    const add = (/** @type {string} */ side) => () => (change({ [side]: [...state().getAll(side), value], moments: `${moments.checked}` }), scrollTo(0, 0));
    return [button("More like this", add("like")), button("Not this", add("not"))];
  }

  /** @param {boolean} focus */
  async function search(focus) {
    const now = state();
    const [k, query] = [Number(now.get("k")) || HITS, `${[now.get("start"), now.get("end"), now.getAll("like"), "|", now.getAll("not")]}`];
    if (shown !== query) tiles.replaceChildren(...asked(now, change));
    shown = query;
    moments.checked = findsMoments(now, index);
    share.value = now.has("motion") || still ? `${Math.round(100 * motion.valueAsNumber)}%` : "(automatic)";
    const from = Number(now.get("start"));
    const tooLong = now.has("upload") && Math.min(Number(now.get("length")), Number(now.get("end")) || Infinity) - from > UPLOAD_SECONDS;
    cut.textContent = tooLong ? `This file is ${clock(Number(now.get("length")))} long, and only two minutes are read: ${clock(from)} to ${clock(from + UPLOAD_SECONDS)}. Choose another start for another part.` : "";
    asking.abort();
    asking = new AbortController();
    status.textContent = "Searching…";
    results.ariaBusy = "true";
    try {
      /** @type {Item[]} */
      const hits = await get(`search?${searchParameters()}&moments=${moments.checked}&k=${k}`, AbortSignal.any([signal, asking.signal]));
      const labelled = hits.map((hit) => ({ ...hit, label: now.get("q") ?? "" }));
      const cards = grid(hits, { scale: now.has("q") ? SCALES.words : SCALES.likeness, link: (hit) => watching(hit, currentSearch()), actions: refinements });
      const more = button("Show more", () => (record({ k: Math.min(1000, 2 * k) }), search(false)), { hidden: hits.length < k || k >= 1000 });
      status.textContent = summary(now, hits, moments.checked);
      results.replaceChildren(box("row", ...saveButtons(async () => labelled)), cards, box("row centred", more));
    } catch (error) {
      if (/** @type {Error} */ (error).name === "AbortError") return;
      status.textContent = "The search did not work.";
      results.replaceChildren(problem(error));
    }
    results.ariaBusy = null;
    if (focus) status.focus({ preventScroll: true });
  }

  motion.oninput = () => (share.value = `${Math.round(100 * motion.valueAsNumber)}%`);
  motion.onchange = () => change({ motion: motion.value }, false);
  moments.onchange = () => {
    if (!moments.checked && first.has("video")) times.forEach((input) => (input.value = ""));
    change({ moments: `${moments.checked}`, start: times[0].value || null, end: times[1].value || null }, false);
  };
  for (const input of times) input.onchange = () => change({ [input.id]: input.value || null }, false);
  root.append(box("query", tiles, controls), status, results);
  await search(true);
}
