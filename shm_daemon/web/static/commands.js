// The dialog that explains a command, asks for the operator's name, and sends it.

import { makeRigPath, postJson, sleep } from "./api.js";
import {
  cloneTemplate,
  createElement,
  getById,
  restoreFocus,
  setFields,
  setNotice,
  setText,
} from "./dom.js";
import { formatAlarmHeading } from "./format.js";
import {
  fetchStatus,
  getStatus,
  isArticleAlarm,
  isRotorAlarm,
  isUnacknowledged,
  lastResponse,
} from "./status.js";

const HOOK_POLL_INTERVAL_MS = 500;

/**
 * By the last segment of the request's path. All but `label` and `description` are optional:
 * - `readBody(fields)` returns the request's further keys.
 * - `fillFields(fields, status)` prepares the command's own fields.
 * - `path` replaces the key in the request's path.
 * - `isAvailable(status)` tells whether the toolbar offers the command.
 * - `affectsAlarm(alarm)` selects the open alarms that are listed under `alarmsHeading`.
 * - `requiresForce`: the daemon rejects the command while there are such alarms, unless forced.
 * - `showsHookOutcomes`: the dialog stays open, and lists what each hook did.
 */
const COMMANDS = {
  ack: {
    label: "Acknowledge",
    description:
      "This records that someone has seen the alarm, and releases its stop request. " +
      "It does not make the rig healthy.",
  },
  "ack-all": {
    label: "Acknowledge all",
    description:
      "This records that someone has seen these alarms, and releases their stop request. " +
      "It does not make the rig healthy.",
    isAvailable: (status) => status.alarms.some(isUnacknowledged),
    affectsAlarm: isUnacknowledged,
    alarmsHeading: "These alarms will be acknowledged:",
  },
  learn: {
    label: "Start learning",
    description:
      "What the rotor does from now on becomes its healthy state. Be sure that it is undamaged. " +
      "The present baseline, if there is one, protects it until the new one is frozen.",
    readBody: (fields) => ({
      extend: fields.extend.checked,
      duration_s: fields.minutes.value ? 60 * fields.minutes.valueAsNumber : null,
    }),
    affectsAlarm: isRotorAlarm,
    alarmsHeading: "Learning now would take the cause of these open alarms for healthy:",
    requiresForce: true,
  },
  "cancel-learning": {
    label: "Stop learning",
    description:
      "The data of this learning period is discarded. The present baseline stays in use.",
    isAvailable: (status) => status.learned_fraction !== null && status.baseline !== "",
  },
  "restore-baseline": {
    label: "Restore baseline",
    description:
      "The rotor is compared with this baseline from now on, and any learning ends. " +
      "The present baseline stays in the list.",
  },
  "add-to-baseline": {
    path: "learn",
    label: "Add to baseline",
    description:
      "What the rotor does from now on is accepted as also healthy, as after a change warning " +
      "whose cause is known. Restoring the present baseline undoes this.",
    readBody: () => ({ extend: true, accept: true }),
  },
  bypass: {
    label: "Bypass channel",
    description:
      "Until the time is up, this channel is left out of the limits and of all analyses, and " +
      "raises no alarm. It is still recorded. Open alarms stay until they are acknowledged.",
    isAvailable: (status) => Object.keys(status.channels).length > 1,
    // No channel is preselected, since a slip would take a working one out of the protection.
    fillFields: (fields, status) =>
      setOptions(fields.channel, ["", ...Object.keys(status.channels)]),
    readBody: (fields) => ({
      channel: fields.channel.value,
      duration_s: 60 * fields.bypass_minutes.valueAsNumber,
    }),
  },
  "cancel-bypass": {
    label: "End bypass",
    description: "The channel is monitored again at once.",
    isAvailable: (status) => Object.keys(status.bypasses).length > 0,
    fillFields: (fields, status) =>
      setOptions(fields.bypassed_channel, Object.keys(status.bypasses)),
    readBody: (fields) => ({ channel: fields.bypassed_channel.value }),
  },
  article: {
    label: "Mount article",
    description:
      "A new article learns its baseline. An article that was mounted here before resumes its " +
      "baseline, damage state and unresolved alarms. The present one's results are kept.",
    readBody: (fields) => ({ article: fields.name.value.trim() }),
    affectsAlarm: isArticleAlarm,
    alarmsHeading:
      "These alarms will be closed. Those about the rotor return if it is mounted again:",
  },
  reset: {
    label: "Reset damage",
    description:
      "The damage state and the accumulated evidence are reset, as after a repair. The baseline " +
      "is kept, and alarms about the rotor stay open until acknowledged and inactive.",
  },
  "test-alarm": {
    label: "Send test alarm",
    description: "An alarm of the kind “test” goes to the hooks, to show that it reaches someone.",
    showsHookOutcomes: true,
  },
};

const dialog = getById("command");
const form = dialog.querySelector("form");
const fields = form.elements;
fields.cancel.onclick = () => dialog.close();
getById("late-result").querySelector("button").onclick = () =>
  (getById("late-result").hidden = true);

export const isCommandAvailable = (name, status) => COMMANDS[name].isAvailable?.(status) ?? true;

/** Ask to confirm the command `name` on `rig`. It quotes `subject`, and also sends `body`. */
export function openCommandDialog(rig, name, { subject = "", body = {} } = {}) {
  const command = COMMANDS[name];
  form.reset();
  for (const fieldset of form.querySelectorAll("fieldset")) {
    fieldset.disabled = fieldset.name !== name;
  }
  command.fillFields?.(fields, getStatus(rig));
  fields.by.value = localStorage.by ?? "";
  setText(getById("command-title"), `${command.label}: ${rig}`);
  setText(getById("command-subject"), subject);
  setText(getById("command-description"), command.description);
  setText(getById("command-error"), "");
  setText(fields.send, command.label);
  getById("hook-outcomes").replaceChildren();
  renderProgress("editing");
  let listedAlarms = renderAffectedAlarms(rig, command);
  const isCurrentDialog = () => dialog.open && form.onsubmit === submitCommand;

  /** Throw, and update the list, if the command affects an alarm that is not listed. */
  function requireListedAlarms() {
    const listedIds = new Set(listedAlarms.map((alarm) => alarm.id));
    const newIds = findAffectedAlarms(rig, command)
      .map((alarm) => alarm.id)
      .filter((id) => !listedIds.has(id));
    if (!newIds.length) return;
    listedAlarms = renderAffectedAlarms(rig, command);
    const action = command.requiresForce ? "confirm" : "repeat";
    throw new Error(
      `Another alarm was raised (${newIds.join(", ")}). Check the list, and ${action}.`,
    );
  }

  async function sendCommand(request) {
    // Nothing is sent until the daemon answers, so that Cancel can stop a command until then.
    renderProgress("connecting");
    await fetchStatus().catch((error) => {
      throw new Error(`Nothing was sent, since the daemon does not answer (${error.message}).`);
    });
    if (!isCurrentDialog()) return false;
    requireListedAlarms();
    renderProgress("sent");
    try {
      await postJson(makeRigPath(rig, command.path ?? name), request);
    } catch (error) {
      // An alarm may have been raised in between. The daemon's refusal names a command-line option.
      if (command.requiresForce && isCurrentDialog()) await fetchStatus().catch(() => {});
      if (command.requiresForce && isCurrentDialog()) requireListedAlarms();
      if (!isCurrentDialog()) showLateResult(`${command.label} (${rig}): ${error.message}`);
      throw error;
    }
    if (!isCurrentDialog()) showLateResult(`${command.label} (${rig}) was executed.`);
    return isCurrentDialog();
  }

  async function submitCommand(event) {
    event.preventDefault();
    localStorage.by = fields.by.value.trim();
    const logbookFields = { by: localStorage.by, comment: fields.comment.value.trim() };
    const request = { ...logbookFields, ...body, ...command.readBody?.(fields) };
    if (command.requiresForce) request.force = fields.force.checked;
    setText(getById("command-error"), "");
    try {
      if (!(await sendCommand(request))) return;
      if (command.showsHookOutcomes) await pollHookOutcomes(rig, isCurrentDialog);
      else dialog.close();
    } catch (error) {
      if (!isCurrentDialog()) return;
      renderProgress("editing");
      setText(getById("command-error"), error.message);
      getById("command-error").scrollIntoView({ block: "nearest" });
    }
  }

  const opener = document.activeElement;
  form.onsubmit = submitCommand;
  dialog.onclose = () => restoreFocus(opener);
  dialog.showModal();
  dialog.scrollTop = 0;
}

function setOptions(menu, names) {
  menu.replaceChildren(...names.map((name) => new Option(name, name)));
}

/** Set the dialog's buttons and note for `stage`: editing, connecting, sent or executed. */
function renderProgress(stage) {
  const notes = {
    connecting: "Waiting for the daemon. Nothing has been sent yet.",
    sent: "The daemon has the command, which can no longer be withdrawn.",
  };
  setText(getById("command-progress"), notes[stage] ?? "");
  setText(fields.cancel, stage === "sent" || stage === "executed" ? "Close" : "Cancel");
  if (stage !== "editing" && document.activeElement === fields.send) fields.cancel.focus();
  fields.send.disabled = stage !== "editing";
  fields.send.hidden = stage === "executed";
}

/** Display the result of a command whose dialog was closed after it had been sent. */
function showLateResult(text) {
  const notice = getById("late-result");
  notice.hidden = false;
  setNotice(notice.querySelector("span"), text);
}

/** List what each hook of `rig` did with the test alarm, until all are done or the dialog closes. */
async function pollHookOutcomes(rig, isCurrentDialog) {
  renderProgress("executed");
  for (let isPending = true; isPending; await sleep(HOOK_POLL_INTERVAL_MS)) {
    await fetchStatus();
    if (!isCurrentDialog()) return;
    const hooks = Object.entries(lastResponse.rigs[rig].hooks);
    const items = hooks.map(([name, { waiting, problem }]) =>
      createElement("li", {
        className: problem ? "error" : waiting ? "" : "delivered",
        textContent: `${name}: ${describeHookOutcome(waiting, problem)}`,
      }),
    );
    const textContent = "This rig has no hook, so the alarm reached nobody.";
    if (!hooks.length) items.push(createElement("li", { className: "error", textContent }));
    getById("hook-outcomes").replaceChildren(...items);
    isPending = hooks.some(([, hook]) => hook.waiting);
  }
}

function describeHookOutcome(waitingCount, problem) {
  if (!waitingCount) return problem ? `rejected (${problem})` : "delivered";
  return problem ? `failed (${problem}); the daemon retries` : "no answer yet";
}

function findAffectedAlarms(rig, { affectsAlarm }) {
  return affectsAlarm ? getStatus(rig).alarms.filter(affectsAlarm) : [];
}

/** List and return the alarms that `command` affects, and withdraw any confirmation of `force`. */
function renderAffectedAlarms(rig, command) {
  const alarms = findAffectedAlarms(rig, command);
  const section = getById("command-alarms");
  section.hidden = !alarms.length;
  setText(section.querySelector("p"), command.alarmsHeading ?? "");
  section.querySelector("ul").replaceChildren(...alarms.map(createAlarmItem));
  fields.confirmation.disabled = !(command.requiresForce && alarms.length);
  fields.force.checked = false;
  return alarms;
}

function createAlarmItem(alarm) {
  const item = cloneTemplate("affected-alarm");
  item.className = alarm.level;
  setFields(item, { heading: formatAlarmHeading(alarm), id: alarm.id, message: alarm.message });
  return item;
}
