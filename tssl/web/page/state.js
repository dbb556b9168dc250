// The URL holds all that a view shows, so Back, Forward, reload and a copied link bring it back.

/** @typedef {Record<string, string | number | string[] | null | undefined>} Values */

/** These parameters make up a search. The player keeps them, to show the hits in its video. */
const SEARCH = ["q", "video", "start", "end", "upload", "name", "length", "like", "not", "motion", "moments", "k"];

export const state = () => new URLSearchParams(location.search);

/** @returns {Values} */
export const currentSearch = () => Object.fromEntries(SEARCH.map((name) => [name, state().getAll(name)]));

/** Return the address of a view. A value that is null or undefined is left out. @param {Values} values */
export function address(values, base = new URLSearchParams()) {
  for (const [name, value] of Object.entries(values)) {
    base.delete(name);
    for (const each of [value ?? []].flat()) base.append(name, typeof each === "number" ? `${+each.toFixed(3)}` : each);
  }
  return `?${base}`.replaceAll("%2F", "/").replaceAll("%2C", ",");
}

/** Record what the view has changed by itself. Back undoes it only if it is a `step`. @param {Values} values */
export function record(values, step = false) {
  history[step ? "pushState" : "replaceState"](step ? null : history.state, "", address(values, state()));
}

/** Go to another view. @param {string} href */
export function go(href) {
  history.replaceState({ scrolled: scrollY }, "");
  history.pushState(null, "", href);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Return the API's parameters for the search in the URL, or null if there is none. Keys are escaped already. */
export function searchParameters() {
  const now = state();
  if (!["q", "video", "upload", "like"].some((name) => now.has(name))) return null;
  const plain = new URLSearchParams(now.has("q") ? { text: `${now.get("q")}` } : {});
  for (const name of ["start", "end", "upload", "motion"]) if (now.get(name)) plain.set(name, `${now.get(name)}`);
  const keyed = ["video", "like", "not"].flatMap((name) => now.getAll(name).map((key) => `${name}=${safe(key)}`));
  return [`${plain}`, ...keyed].join("&");
}

/** A key in a typed URL may hold what the server would have escaped. @param {string} key */
export const safe = (key) => key.replace(/[^\w%/.,~-]/gu, encodeURIComponent);

/** Keep a value for this tab, also over a reload. @type {(name: string, value: unknown) => void} */
export const keep = (name, value) => sessionStorage.setItem(name, JSON.stringify(value));

/** @type {(name: string) => any[]} */
export const kept = (name) => JSON.parse(sessionStorage.getItem(name) ?? "[]");
