// This view shows each pair of duplicates side by side, at the same moment.

/** @typedef {import("./api.js").Item & {kind?: "copy" | "excerpt" | "part", group?: number}} Item */
import { ensure, get } from "./api.js";
import { card, previewOnHover } from "./cards.js";
import { box, button, counted, element, hint } from "./dom.js";
import { saveButtons } from "./saving.js";
import { record, state } from "./state.js";

const PAGE = 24;
const KINDS = {
  copy: (/** @type {Item} */ { group }) => `Copies of one video (group ${group}).`,
  excerpt: () => "The left video is an excerpt of the right one.",
  part: () => "These share only this part, so keep both.",
};

/** @param {Item[]} pair */
function sideBySide(pair) {
  const cards = pair.map((item) => card(item, { hover: false, actions: () => [] }));
  const made = box("pair", ...cards, hint(KINDS[pair[0].kind ?? "part"](pair[0])));
  previewOnHover(made, pair.map((item, side) => [item, /** @type {Element} */ (cards[side].querySelector(".picture"))]));
  return made;
}

/** @type {(root: HTMLElement, signal: AbortSignal) => Promise<void>} */
export async function show(root, signal) {
  const [job, list] = [box("job"), box("pairs")];
  root.append(element("h1", {}, "Duplicates"), job);
  if (!(await ensure("duplicates", job, signal))) return;
  /** @type {Item[][]} */
  const pairs = await get("duplicates", signal);
  if (!pairs.length) return root.append(element("p", { id: "status" }, "No video is a copy of another, or of a part of one."));
  const more = button("Show more", () => extend(list.children.length + PAGE));
  /** @param {number} count */
  function extend(count) {
    list.append(...pairs.slice(list.children.length, count).map(sideBySide));
    more.hidden = count >= pairs.length;
    record({ count: count > PAGE ? count : null });
  }
  const text = `${counted(pairs.length, "pair")}: copies first, then excerpts and shared parts. Point at a pair to play both. Their sound is not compared.`;
  const rows = async () => pairs.flatMap((pair, n) => pair.map((item) => ({ ...item, label: `${pair[0].kind} ${pair[0].group ?? n + 1}` })));
  root.append(element("p", { id: "status" }, text), box("row", ...saveButtons(rows)), list, box("row centred", more));
  extend(Number(state().get("count")) || PAGE);
}
