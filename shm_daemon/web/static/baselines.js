// The dialog that lists the mounted article's baselines, and offers to restore or add to one.

import { getJson, makeRigPath } from "./api.js";
import { openCommandDialog } from "./commands.js";
import { cloneTemplate, getById, setFields, setText } from "./dom.js";
import { formatDateTime } from "./format.js";
import { STATUS_TIMEOUT_MS } from "./status.js";

const dialog = getById("baselines");

/** Fetch the baselines of `article`, which is mounted on `rig`, and list them, the newest first. */
export async function openBaselinesDialog({ rig, article }) {
  let baselines = [];
  let message = "";
  try {
    ({ baselines } = await getJson(makeRigPath(rig, "baselines"), STATUS_TIMEOUT_MS));
    if (!baselines.length) message = "This article has no baseline yet.";
  } catch (error) {
    message = `The baselines cannot be listed (${error.message}).`;
  }
  setText(getById("baselines-title"), `Baselines of ${article}: ${rig}`);
  setText(getById("baselines-message"), message);
  const items = baselines.toReversed().map((baseline) => createBaselineItem(rig, baseline));
  dialog.querySelector("ul").replaceChildren(...items);
  Object.assign(dialog.querySelector('[name="add"]'), {
    hidden: !baselines.some((baseline) => baseline.active),
    onclick() {
      dialog.close();
      openCommandDialog(rig, "add-to-baseline");
    },
  });
  dialog.showModal();
}

function createBaselineItem(rig, { name, time, description, active }) {
  const item = cloneTemplate("baseline");
  const origin = time === null ? "From the config" : `Frozen ${formatDateTime(time)}`;
  const details = `${origin}; ${description}`;
  setFields(item, { name, details });
  item.querySelector(".active").hidden = !active;
  Object.assign(item.querySelector("button"), {
    hidden: active,
    onclick() {
      dialog.close();
      openCommandDialog(rig, "restore-baseline", {
        subject: `${name}\n${details}`,
        body: { name },
      });
    },
  });
  return item;
}
