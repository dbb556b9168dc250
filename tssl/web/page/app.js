// Names reach the page through textContent alone.

/** @typedef {{video: string, key: string, duration: number, score?: number, start?: number, end?: number}} Item */
/** @typedef {{item: Item, file?: never} | {item?: never, file: File}} Query An indexed video, or a file. */

/** @param {string} id */
const $ = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
/** @type {Query | null} */
let query = null;
/** @type {AbortController | null} The request whose answer is still wanted. */
let pending = null;
/** @type {string | null} It is null until the slider is moved. */
let motion = null;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {string} text */
function say(text, error = false) {
  Object.assign($("status"), { textContent: text, className: error ? "error" : "" });
}

/** @type {(url: string, options?: RequestInit) => Promise<any>} */
async function ask(url, options = {}) {
  pending?.abort();
  pending = new AbortController();
  try {
    const response = await fetch(url, { ...options, signal: pending.signal });
    const answer = await response.json();
    if (response.ok) return answer;
    $("grid").replaceChildren();
    say(answer.detail[0].msg ?? answer.detail, true);
  } catch (error) {
    if (/** @type {Error} */ (error).name !== "AbortError") say("The server does not answer. Is tssl serve still running?", true);
  }
}

// Only the previews on screen are made and played.
const onScreen = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!target.isConnected) onScreen.unobserve(target);
    if (isIntersecting) target.dispatchEvent(new Event("shown"));
    else /** @type {HTMLVideoElement} */ (target).pause();
  }
});

/** @type {(item: Item, playing: boolean) => HTMLVideoElement} */
function player(item, playing) {
  const where = `video=${item.key}&start=${item.start ?? 0}`;
  const video = element("video", { muted: true, loop: true, playsInline: true, preload: "none" });
  for (const container of ["webm", "mp4"]) {
    const src = `api/preview?${where}${item.end ? `&end=${item.end}` : ""}&container=${container}`;
    video.append(element("source", { src, type: `video/${container}` }));
  }
  const play = () => video.play().catch(() => {});
  video.addEventListener("shown", async () => {
    if (!video.poster) {
      const response = await fetch(`api/poster?${where}`);
      if (!response.ok) return video.replaceWith(element("span", { className: "missing" }, (await response.json()).detail));
      video.poster = URL.createObjectURL(await response.blob());
    }
    if (playing) play();
  });
  if (!playing) Object.assign(video, { onmouseenter: play, onmouseleave: () => video.pause() });
  onScreen.observe(video);
  return video;
}

/** @type {(name: string, facts: string) => HTMLElement[]} */
function caption(name, facts) {
  return [element("span", { className: "name", title: name }, name), element("span", { className: "facts" }, facts)];
}

/** @param {Item} item */
function card(item) {
  const time = item.end === undefined ? `${item.duration.toFixed(1)} s` : `${item.start?.toFixed(1)} to ${item.end.toFixed(1)} s`;
  const scored = item.score !== undefined;
  const parts = caption(item.video, scored ? `${item.score?.toFixed(3)} · ${time}` : time);
  return element("button", { className: "card", onclick: () => choose({ item }) }, player(item, scored), ...parts);
}

async function browse(offset = 0) {
  query = null;
  $("query").hidden = true;
  const page = await ask(`api/videos?${new URLSearchParams({ text: $("filter").value, offset: `${offset}` })}`);
  if (!page) return;
  if (motion === null) $("motion").value = page.motion;
  for (const id of ["moments", "start", "end"]) $(id).disabled = !page.window;
  if (!offset) $("grid").replaceChildren();
  $("grid").append(...page.videos.map(card));
  $("more").hidden = $("grid").children.length >= page.total;
  say(`${page.total.toLocaleString()} videos. Click one to find others like it, or drop a video or an image here.`);
}

/** @param {File} file */
function shownFile(file) {
  const src = URL.createObjectURL(file);
  const media = file.type.startsWith("image/") ? element("img", { src, alt: "" }) : element("video", { src, muted: true, loop: true, autoplay: true });
  media.onerror = () => media.replaceWith(element("span", { className: "missing" }, "Your browser cannot show this file."));
  return media;
}

/** @param {Query} chosen */
function choose(chosen) {
  query = chosen;
  const { item, file } = chosen;
  $("start").value = `${item?.start ?? ""}`;
  $("end").value = `${item?.end ?? ""}`;
  if (file?.type.startsWith("image/") && !$("moments").disabled) $("moments").checked = true;
  const media = file ? shownFile(file) : player(item, true);
  $("asked").replaceChildren(element("div", { className: "card" }, media, ...caption(file ? file.name : item.video, "Query")));
  $("query").hidden = false;
  $("more").hidden = true;
  scrollTo(0, 0);
  search();
}

function showShare() {
  $("share").value = `${Math.round(100 * $("motion").valueAsNumber)}%`;
}

async function search() {
  if (!query) return;
  const { item, file } = query;
  if (item && ($("start").value || $("end").value)) $("moments").checked = true;
  const options = new URLSearchParams({ k: "18", moments: `${$("moments").checked}` });
  if (motion !== null) options.set("motion", motion);
  for (const id of ["start", "end"]) if ($(id).value) options.set(id, $(id).value);
  if (file) options.set("name", file.name);
  showShare();
  say("Searching…");
  const hits = await (file ? ask(`api/search?${options}`, { method: "POST", body: file }) : ask(`api/search?${options}&video=${item.key}`));
  if (!hits) return;
  $("grid").replaceChildren(...hits.map(card));
  say(`The ${hits.length} nearest ${$("moments").checked ? "moments" : "videos"}, with their cosines.`);
}

$("filter").oninput = () => browse();
$("more").onclick = () => browse($("grid").children.length);
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  const file = $("file").files?.[0];
  if (file) choose({ file });
  $("file").value = "";
};
$("motion").oninput = showShare;
$("controls").onsubmit = (event) => event.preventDefault();
$("controls").onchange = ({ target }) => {
  if (target === $("motion")) motion = $("motion").value;
  if (target === $("moments") && !$("moments").checked) $("start").value = $("end").value = "";
  search();
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  if (event.dataTransfer?.files.length) choose({ file: event.dataTransfer.files[0] });
};
browse();
