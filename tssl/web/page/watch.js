// This view plays one video, with its timeline and the panel for marking it.

/** @import {Item} from "./api.js" */
/** @import {Mark} from "./marks.js" */
/** @import {Span} from "./timeline.js" */
import { about, ensure, get } from "./api.js";
import { similar, watching } from "./cards.js";
import { box, button, clock, complain, css, element, hint, menu, problem, rgb } from "./dom.js";
import { Marker } from "./marker.js";
import { KEYS, change, colourOf, labels, step } from "./marks.js";
import { attach, play } from "./player.js";
import { address, currentSearch, go, kept, record, safe, searchParameters, state } from "./state.js";
import { Timeline } from "./timeline.js";

const HELP = [
  ["Space", "play or pause"], ["← →", "one second; with Shift, ten"], [", .", "one frame"], ["+ −", "zoom the timeline"],
  ["[ ]", "start and end a range"], ["1 2 3 …", "mark with a label"], ["Enter", "accept a suggestion, or search with the range"],
  ["Delete", "remove the mark"], ["Ctrl+Z", "undo; with Shift, redo"], ["↑ ↓", "previous and next in the list"], ["Esc", "clear the range"],
];

/** @typedef {{label: string, start: number | null, end: number | null, score: number}} Interval */

/** Return the addresses before and after this one: in the list that it was opened from, or else among all videos. */
function neighbours(/** @type {import("./player.js").Playable} */ item, /** @type {boolean} */ reviewing) {
  /** @type {{key: string, href: string}[]} */
  const list = kept("list");
  const exact = list.findIndex(({ href }) => href === location.search);
  const at = exact < 0 ? list.findIndex(({ key }) => key === item.key) : exact;
  const others = [item.previous, item.next].map((key) => (reviewing ? "?view=label" : key && watching({ ...item, key })));
  return [-1, 1].map((by, side) => (at >= 0 && list[at + by]?.href) || others[side]);
}

/** @type {(root: HTMLElement, signal: AbortSignal) => Promise<void>} */
export async function show(root, signal) {
  const first = state();
  /** @type {import("./player.js").Playable} */
  const item = await get(`playback?video=${safe(first.get("play") ?? "")}`, signal);
  const [start, reviewing] = [Math.min(Number(first.get("t")) || 0, item.duration), first.has("suggested")];
  const video = element("video", { playsInline: true, loop: reviewing && !first.has("to") });
  const [screen, actions, job] = [box("screen", video), box("row chosen"), box("job")];
  const [previous, next] = neighbours(item, reviewing);
  /** @type {[number, number] | null} */
  let range = null;
  /** @type {string | null} The label that the latest fit suggests for the range, or for the whole video. */
  let suggested = null;
  /** @type {Mark | null} */
  let chosenMark = null;
  let rangeStart = start;
  let time = start; // the video's own is lost when it is unloaded

  const seek = (/** @type {number} */ to) => (video.currentTime = time = Math.min(item.duration, Math.max(0, to)));
  const toggle = () => (video.paused ? play(video) : video.pause());
  const turn = (/** @type {string | undefined} */ href) => href && go(href);
  const timeline = new Timeline(item, start, [...(searchParameters() ? ["Hits"] : []), "Phases", "Idle", "Predicted", "Labels"], { seek, select: choose });
  const marker = new Marker(item, { time: () => (signal.aborted ? time : video.currentTime), range: () => range, marked, draw: drawMarks }, reviewing ? !first.has("to") : null, signal);

  /** @type {(wanted: [number, number] | null, label?: string | null, mark?: Mark | null) => void} */
  function select(wanted, label = null, mark = null) {
    [range, suggested, chosenMark] = [wanted, label, mark];
    timeline.mark(range);
    const text = [range && `${clock(range[0])} to ${clock(range[1])}`, label && `The model suggests “${label}”`].filter(Boolean).join(". ");
    const search = Object.assign(similar({ ...item, start: range?.[0], end: range?.[1] }), range && { textContent: "Search with this range" });
    actions.replaceChildren(...(text ? [element("b", {}, text)] : []), ...(label ? [button("Accept", accept, { className: "primary" })] : []), search);
    if (mark) actions.append(button("Remove this mark", remove));
    actions.append(hint(text ? "A label's key marks it." : "Drag over the timeline to choose a range."));
  }

  /** Select what the user points at, and show its start. @type {typeof select} */
  function choose(wanted, label, mark) {
    select(wanted, label, mark);
    if (wanted) (video.pause(), seek(wanted[0]));
    record({ t: wanted?.[0] ?? time, to: wanted?.[1], suggested: null });
  }

  /** @param {boolean} whole */
  function marked(whole) {
    if (next && (whole || state().has("suggested"))) go(next);
    else choose(null);
  }

  function accept() {
    marker.add(`${suggested}`, range);
    marked(!range);
  }

  function remove() {
    const here = marker.saved.find(({ start, end }) => end !== null && Number(start) <= time && time < end);
    const mark = chosenMark ?? here ?? marker.saved.find(({ end }) => end === null);
    if (mark) change({ remove: [mark] });
    choose(null);
  }

  /** @type {(found: {start?: number | null, end?: number | null}, text: string, colour: string, ...chosen: [string?, Mark?]) => Span} */
  function span({ start, end }, text, colour, label, mark) {
    return { start: start ?? 0, end: end ?? timeline.duration, text, colour, choose: () => choose(end ? [start ?? 0, end] : null, label, mark) };
  }

  function drawMarks() {
    const saved = marker.saved.toSorted((a, b) => Number(b.end === null) - Number(a.end === null)); // a whole video's lies under the others
    const open = marker.open && { label: marker.open.label, start: Math.min(marker.open.start, time), end: Math.max(marker.open.start, time) };
    const unsaved = [...marker.pending, ...(open ? [open] : [])].map((mark) => ({ ...span(mark, mark.label, colourOf(mark.label)), pending: true }));
    timeline.set("Labels", [...saved.map((mark) => span(mark, mark.label, colourOf(mark.label), undefined, mark)), ...unsaved]);
  }

  async function drawTracks() {
    /** @type {Record<string, Interval[]>} */
    const { phases, idle, predictions } = await get(`tracks?video=${item.key}`, signal);
    const discover = () => ensure("discover", job, signal).then(drawTracks).catch((error) => signal.aborted || complain(error));
    const number = (/** @type {Interval} */ phase) => Number(phase.label.split(" ")[1]);
    timeline.set("Phases", phases.length ? phases.map((phase) => span(phase, `${number(phase)}`, css(rgb(20 + number(phase) - 1)))) : button("Find phases in all videos", discover));
    timeline.set("Idle", idle.map((found) => span(found, "", "#777")));
    const predicted = predictions.map((found) => ({ ...span(found, found.label, colourOf(found.label), found.label), strength: found.score }));
    timeline.set("Predicted", predicted.length ? predicted : hint("Nothing is fitted yet."));
    acceptAll.hidden = !predictions.some(({ end }) => end !== null);
  }

  async function drawHits() {
    if (!searchParameters() || !(await about()).window) return;
    /** @type {Item[]} */
    const hits = await get(`search?${searchParameters()}&within=${item.key}&k=${Math.min(200, 5 + Math.round(item.duration / 20))}`, signal).catch(() => []);
    const good = hits.filter((hit, rank) => !rank || Number(hit.score) >= (first.has("q") ? 0.5 : 0.15));
    timeline.set("Hits", good.map((hit) => ({ ...span(hit, `${Math.max(0, Math.round(100 * Number(hit.score)))}`, "#2a6fd6"), strength: hit.score })));
  }

  const acceptAll = button("Accept all predictions here", async () => {
    /** @type {Item[]} */
    const rest = await get(`suggestions?video=${item.key}`, signal);
    change({ add: rest.map(({ video, label = "", start = null, end = null }) => ({ video, label, start, end })) });
  }, { hidden: true });
  const playing = button("Pause", toggle, { id: "play" });
  const position = element("input", { type: "range", min: "0", max: `${item.duration}`, step: "any", value: `${start}`, ariaLabel: "Position" });
  const [elapsed, speed] = [element("output"), menu([0.25, 0.5, 1, 2, 4].map((rate) => [`${rate}`, `${rate}x`]), "1", "Speed")];
  const sound = button("Sound", () => (video.muted = !video.muted), { hidden: !item.type, ariaPressed: "true" });
  position.oninput = () => seek(position.valueAsNumber);
  speed.onchange = () => ((video.playbackRate = Number(speed.value)), speed.blur());
  video.onclick = toggle;
  video.onvolumechange = () => (sound.ariaPressed = `${!video.muted}`);
  video.onended = () => marker.close();
  video.onplay = video.onpause = video.onseeked = ({ type }) => {
    playing.textContent = video.paused ? "Play" : "Pause";
    if (type !== "play" && !range && !signal.aborted && !state().has("suggested")) record({ t: video.currentTime, to: null });
  };
  video.ontimeupdate = () => {
    if (signal.aborted) return;
    position.valueAsNumber = time = video.currentTime;
    elapsed.value = `${clock(time)} / ${clock(item.duration)}`;
    timeline.follow(time);
    if (marker.open) drawMarks();
    if (!range || (time > range[0] - 0.3 && time < range[1] + 0.3 && !video.ended)) return;
    if (state().has("suggested")) (seek(range[0]), play(video));
    else select(null);
  };

  /** @type {Record<string, (event: KeyboardEvent) => unknown>} */
  const commands = {
    " ": toggle,
    ArrowLeft: ({ shiftKey }) => seek(video.currentTime - (shiftKey ? 10 : 1)),
    ArrowRight: ({ shiftKey }) => seek(video.currentTime + (shiftKey ? 10 : 1)),
    ",": () => (video.pause(), seek(video.currentTime - 1 / item.fps)),
    ".": () => (video.pause(), seek(video.currentTime + 1 / item.fps)),
    ArrowUp: () => turn(previous),
    ArrowDown: () => turn(next),
    "+": () => timeline.zoom(0.5),
    "-": () => timeline.zoom(2),
    "[": () => (select(null), timeline.mark([(rangeStart = video.currentTime), rangeStart])),
    "]": () => video.currentTime > rangeStart && choose([rangeStart, video.currentTime]),
    Enter: () => (suggested ? accept() : actions.querySelector("a")?.click()),
    Delete: remove,
    Backspace: remove,
    Escape: () => choose(null),
  };
  addEventListener("keydown", (event) => {
    const target = /** @type {HTMLElement} */ (event.target);
    const [key, control] = [event.key, event.ctrlKey || event.metaKey];
    if (target.matches("input:not([type=range]), select") || (key === "Enter" && target.matches("a, button, summary"))) return;
    const label = key.length === 1 && !event.repeat && labels()[KEYS.indexOf(key.toLowerCase())];
    const history = key.toLowerCase() === "z" && (() => (event.shiftKey ? step("redo") : marker.undo()));
    const command = control ? history : event.altKey && key.length > 1 ? null : label ? () => marker.press(label) : commands[key];
    if (command) (event.preventDefault(), command(event));
  }, { signal });

  const back = searchParameters() ? [element("a", { href: address({ view: "search", ...currentSearch() }) }, "All results")] : [];
  const turns = [button("Previous", () => turn(previous), { disabled: !previous }), button("Next", () => turn(next), { disabled: !next })];
  const title = element("h1", { tabIndex: -1 }, item.video);
  const help = element("details", {}, element("summary", {}, "Keys"), element("dl", {}, ...HELP.flatMap(([keys, text]) => [element("dt", {}, keys), element("dd", {}, text)])));
  const fit = element("a", { href: "?view=label&fit=now", className: "button primary" }, "Fit and suggest");
  const stage = box("stage", screen, box("row transport", playing, position, elapsed, speed, sound), timeline.element, actions, job);
  root.append(box("row", title, ...back, ...turns), box("watch", stage, element("aside", {}, marker.element, box("row", fit, acceptAll), help)));
  title.focus({ preventScroll: true });
  select(first.has("to") ? [start, Number(first.get("to"))] : null, first.get("suggested"));
  const started = Promise.withResolvers();
  video.onloadeddata = started.resolve;
  attach(video, item, start, signal, (error) => (screen.after(problem(error)), started.resolve(null)));
  await Promise.all([marker.refresh(), Promise.race([started.promise, new Promise((resolve) => setTimeout(resolve, 1500))])]);
  timeline.showPictures();
  await Promise.all([drawTracks(), drawHits()]);
}
