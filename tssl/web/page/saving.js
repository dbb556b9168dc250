// Any list of videos or moments can be saved as a table or as clips.

/** @import {Item} from "./api.js" */
import { follow, post } from "./api.js";
import { box, button, complain, counted, download, element, hint } from "./dom.js";

/** Return the two buttons. A number in the list is a video's position among all. @param {() => Promise<(Item | number)[]>} listed */
export function saveButtons(listed) {
  const place = box("job");
  const table = async () => download(await (await post("table", await listed())).blob(), "tssl-list.csv");
  async function clips() {
    const { job } = await (await post("clips", await listed())).json();
    const result = (await follow(job, place))?.result;
    if (!result) return;
    const archive = element("a", { href: `api/clips/${job}`, download: "clips.zip" }, "Download them");
    place.prepend(hint(`${counted(result.clips, "clip")} in ${result.folder}. `, archive));
  }
  return [button("Save as a table", () => table().catch(complain)), button("Save as clips", () => clips().catch(complain)), place];
}
