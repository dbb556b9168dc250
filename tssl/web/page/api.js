// These functions talk to the server.

import { box, button, element, hint, problem } from "./dom.js";

/**
 * An item is a video or a moment of one. Its key is its id, escaped for a URL.
 * @typedef {{video: string, key: string, duration: number, start?: number, end?: number, score?: number, label?: string}} Item
 * @typedef {{total: number, motion: number, window: number, text: boolean, longest: number, report: boolean}} About
 */

export class Refusal extends Error {
  /** @param {string} message @param {number} status It is 0 if there was no answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @type {(route: string, options?: RequestInit) => Promise<Response>} */
export async function request(route, options = {}) {
  const response = await fetch(`api/${route}`, options).catch((error) => {
    throw options.signal?.aborted ? error : new Refusal("The server does not answer. Is tssl serve still running?", 0);
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: "The server has failed; its terminal says why" }));
  const message = Array.isArray(detail) ? `the value of “${detail[0].loc.at(-1)}” cannot be used: ${detail[0].msg.toLowerCase()}` : detail;
  throw new Refusal(message, response.status);
}

/** @type {(route: string, signal?: AbortSignal) => Promise<any>} */
export const get = async (route, signal) => (await request(route, { signal })).json();

/** @type {(route: string, body?: unknown, signal?: AbortSignal) => Promise<Response>} */
export const post = (route, body, signal) =>
  request(route, { method: "POST", body: JSON.stringify(body), headers: { "content-type": "application/json" }, signal });

/** @type {Promise<About> | undefined} */
let facts;
/** Return what holds for the whole index. @returns {Promise<About>} */
export function about() {
  facts ??= get("videos?limit=1");
  facts.catch(() => (facts = undefined));
  return facts;
}

/** @param {number} milliseconds */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Show a job's progress in `place` until it ends. Return the job if it is done, and else show why not.
 * @type {(name: string, place: HTMLElement, signal?: AbortSignal) => Promise<{result: any} | null>}
 */
export async function follow(name, place, signal) {
  const [bar, phase] = [element("progress"), element("span", { role: "status" })];
  const shown = box("row", bar, phase, button("Stop", () => request(`jobs/${name}`, { method: "DELETE" })));
  for (;;) {
    const job = await get(`jobs/${name}`, signal);
    if (!["waiting", "running"].includes(job.state)) {
      place.replaceChildren(...(job.state === "failed" ? [problem(job.phase)] : (job.notes ?? []).map((/** @type {string} */ note) => hint(note))));
      return job.state === "done" ? job : null;
    }
    if (!place.contains(shown)) place.replaceChildren(shown);
    phase.textContent = `${job.phase}…`;
    if (job.share === null) bar.removeAttribute("value");
    else bar.value = job.share;
    await pause(200);
  }
}

/** Start a job unless it has run before, and follow it. @type {typeof follow} */
export async function ensure(name, place, signal) {
  if ((await get(`jobs/${name}`, signal)).state !== "done") await post(`jobs/${name}`, undefined, signal);
  return follow(name, place, signal);
}
