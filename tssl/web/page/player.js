// A video plays from its own file if the browser knows its codec. Otherwise the server converts it in parts
// as they are needed, starting wherever the viewer is.

import { request } from "./api.js";

/** @typedef {import("./api.js").Item & {fps: number, type?: string, previous?: string, next?: string}} Playable */

const TYPES = { mp4: 'video/mp4; codecs="avc1.42c028"', webm: 'video/webm; codecs="vp9"' }; // the quicker to encode first
const PART_SECONDS = 10;
const AHEAD_SECONDS = 5;
const SLACK = 0.15;

/** @type {(target: EventTarget, name: string) => Promise<unknown>} */
const once = (target, name) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));

/** Return the second up to which the video can play on from `time`, or null if it cannot. @type {(ranges: TimeRanges, time: number) => number | null} */
function readyUntil(ranges, time) {
  for (let n = 0; n < ranges.length; n++) if (ranges.start(n) <= time && time <= ranges.end(n) + SLACK) return ranges.end(n);
  return null;
}

/** @type {(video: HTMLVideoElement, item: Playable, start: number, signal: AbortSignal, fail: (error: unknown) => void) => Promise<void>} */
async function convert(video, item, start, signal, fail) {
  const [container, type] = Object.entries(TYPES).find(([, type]) => window.MediaSource?.isTypeSupported(type)) ?? [];
  if (!type) return fail("This browser plays neither H.264 nor VP9; try another one");
  const source = new MediaSource();
  video.src = URL.createObjectURL(source);
  video.currentTime = start;
  await once(source, "sourceopen");
  URL.revokeObjectURL(video.src);
  if (source.readyState !== "open") return; // the viewer has left meanwhile
  const duration = Math.max(item.duration, 0.1);
  source.duration = duration;
  const buffer = source.addSourceBuffer(type);
  /** @type {{from: number, stop: AbortController} | null} */
  let part = null;
  let failed = false;

  /** @type {(from: number, signal: AbortSignal) => Promise<void>} */
  async function append(from, signal) {
    const response = await request(`part?video=${item.key}&start=${from}&seconds=${PART_SECONDS}&container=${container}`, { signal });
    if (source.readyState === "open") buffer.abort(); // the part before may have stopped halfway
    buffer.timestampOffset = from;
    const reader = /** @type {ReadableStream} */ (response.body).getReader();
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      buffer.appendBuffer(chunk.value);
      await once(buffer, "updateend");
    }
    if ((readyUntil(buffer.buffered, from + 0.05) ?? 0) < Math.min(from + 1, duration - SLACK)) throw new Error("This part of the video cannot be played");
  }

  async function fill() {
    if (signal.aborted || failed || source.readyState === "closed") return;
    const time = video.currentTime;
    const ready = readyUntil(buffer.buffered, time);
    if (part) return ready === null && !(part.from <= time && time < part.from + 1) ? part.stop.abort() : undefined;
    if (ready !== null && ready >= duration - SLACK) return source.readyState === "open" ? source.endOfStream() : undefined;
    if (ready !== null && ready - time > AHEAD_SECONDS * Math.max(1, video.playbackRate)) return;
    const from = Math.max(0, Math.min(ready ?? time - 0.01, duration - 0.1));
    const { stop } = (part = { from, stop: new AbortController() });
    await append(from, AbortSignal.any([signal, stop.signal])).catch((error) => {
      failed = !signal.aborted && !stop.signal.aborted;
      if (failed) fail(error);
    });
    part = null;
    fill();
  }

  for (const name of ["timeupdate", "waiting", "ratechange"]) video.addEventListener(name, fill, { signal });
  for (const name of ["seeking", "play"]) video.addEventListener(name, () => ((failed = false), fill()), { signal });
  fill();
}

/** A browser may refuse sound until the user has pressed something. @param {HTMLVideoElement} video */
export function play(video) {
  video.play().catch((error) => error.name === "NotAllowedError" && !video.muted && ((video.muted = true), play(video)));
}

/** Play an item from a second on, until `signal` says that the view is gone. @type {(...given: Parameters<typeof convert>) => void} */
export function attach(video, item, start, signal, fail) {
  const converted = () => (convert(video, item, video.currentTime || start, signal, fail), play(video));
  signal.addEventListener("abort", () => (video.removeAttribute("src"), video.load()));
  if (!item.type || !video.canPlayType(item.type)) return converted();
  video.addEventListener("error", converted, { once: true, signal });
  video.src = `api/file?video=${item.key}`;
  video.currentTime = start;
  play(video);
}
