// The overview of all rigs: their tiles, their open alarms and the tab's title.

import { downloadCapture } from "./api.js";
import { openCommandDialog } from "./commands.js";
import { cloneTemplate, getById, reconcileChildren, setFields } from "./dom.js";
import {
  capitalizeSentence,
  formatAlarmHeading,
  formatDateTime,
  formatDuration,
} from "./format.js";
import { isArticleAlarm, isRotorAlarm, isUnacknowledged } from "./status.js";

const STYLES_BY_URGENCY = ["alarmed", "disconnected", "warning", "unknown", "learning", "healthy"];
const CONDITION_LABELS = { unknown: "Unknown", learning: "Learning", healthy: "Healthy" };
// The most urgent first.
const KIND_LABELS = {
  damage: "Damage",
  limit: "Over limit",
  mistuning: "Blade damage",
  forecast: "Damage forecast",
  change: "Changed",
  sensor: "Sensor fault",
  daemon: "Daemon fault",
  test: "Test alarm",
};
const LEVEL_LABELS = { critical: "Critical alarm", warning: "Warning" };
const DISCONNECTED_FIELDS = { speed: "–", motion: "speed", evidence: "–", sensors: "–" };
const MAX_LISTED_ALARMS = 50;
const MAX_SPEED_AGE_S = 10; // after that, the speed is labelled as the last known one

/** Return the `style`, `label`, alarm `level` and `reason` with which a tile leads. */
function makeHeadline({ condition, reason, alarms, evidence }) {
  const kinds = Object.keys(KIND_LABELS);
  const isLeading = (alarm) =>
    isRotorAlarm(alarm) || isUnacknowledged(alarm) || alarm.kind === "change";
  const getRank = (alarm) =>
    kinds.length * (2 * !isRotorAlarm(alarm) + (alarm.level !== "critical")) +
    kinds.indexOf(alarm.kind);
  const [alarm] = alarms.filter(isLeading).toSorted((a, b) => getRank(a) - getRank(b));
  if (condition === "alarmed" && alarm) {
    const isUnmonitored = alarm.kind === "mistuning" && !("blade" in alarm.details);
    return {
      style: alarm.level === "critical" ? "alarmed" : "warning",
      label: isUnmonitored ? "Blades not monitored" : KIND_LABELS[alarm.kind],
      level: LEVEL_LABELS[alarm.level],
      reason: alarm.message,
    };
  }
  // The data differs from the baseline, but not yet for long enough to raise an alarm.
  if (condition !== "learning" && evidence >= 1) {
    return { style: "warning", label: KIND_LABELS.change, level: "", reason };
  }
  return { style: condition, label: CONDITION_LABELS[condition] ?? "Alarmed", level: "", reason };
}

/** Return the headline of a status that is out of date. It recalls an alarm. */
function makeDisconnectedHeadline(status) {
  const lastAlarm = status.condition === "alarmed" ? ` It was alarmed: ${status.reason}` : "";
  const reason = `The state of this rig is not known.${lastAlarm}`;
  return { style: "disconnected", label: "No contact", level: "", reason };
}

/** Display a tile for each rig's status. `nowS` is by the daemon's clock, not the browser's. */
export function renderTiles(statuses, { nowS, isDisconnected, selectedRig }) {
  const getHeadline = isDisconnected ? makeDisconnectedHeadline : makeHeadline;
  reconcileChildren(getById("tiles"), statuses, {
    getKey: (status) => status.rig,
    create(status) {
      const tile = cloneTemplate("tile");
      tile.onclick = () => (location.hash = encodeURIComponent(status.rig));
      return tile;
    },
    update(tile, status) {
      const { style, label, level, reason } = getHeadline(status);
      const isLearning = !isDisconnected && status.learned_fraction !== null;
      const percent = Math.floor(100 * status.learned_fraction);
      tile.className = `tile ${style}`;
      tile.ariaCurrent = status.rig === selectedRig;
      const progress = tile.querySelector("progress");
      progress.hidden = !isLearning;
      progress.value = status.learned_fraction ?? 0;
      const dataAgeS = status.heard_s === null ? null : nowS - status.heard_s;
      setFields(tile, {
        rig: status.rig,
        article: status.article,
        condition: label,
        level,
        reason: capitalizeSentence(reason),
        learning: isLearning && style !== "learning" ? `Learning a baseline: ${percent}%` : "",
        notices: status.notices.map((notice) => `Notice: ${notice}`).join("\n"),
        age: dataAgeS === null ? "–" : formatDuration(dataAgeS),
        ...(isDisconnected ? DISCONNECTED_FIELDS : formatLiveFields(status, dataAgeS)),
      });
    },
  });
  const getRank = ({ style }) => STYLES_BY_URGENCY.indexOf(style);
  const [headline] = statuses.map(getHeadline).toSorted((a, b) => getRank(a) - getRank(b));
  const titleParts = [headline?.label, headline?.level, "shm-daemon"];
  document.title = titleParts.filter(Boolean).join(" · ");
}

/** Return a tile's texts, by `data-field`, for a current status. */
function formatLiveFields({ speed, evidence, channels }, dataAgeS) {
  const faults = Object.values(channels);
  const rpm = speed.rpm?.toLocaleString("en", { maximumFractionDigits: 0 });
  // Truncated, so that 0.999 does not read as the threshold.
  const healthIndex = evidence?.toLocaleString("en", {
    maximumSignificantDigits: 2,
    roundingMode: "trunc",
  });
  const motion = dataAgeS > MAX_SPEED_AGE_S ? "last known speed" : speed.motion;
  return {
    speed: rpm ? `${rpm} rpm` : "–",
    motion: speed.motion === "unmeasured" ? "speed" : motion,
    evidence: healthIndex ?? "–",
    sensors: faults.length ? `${faults.filter((fault) => !fault).length} of ${faults.length}` : "–",
  };
}

/** List all rigs' open alarms: unacknowledged ones first, then critical ones, then the newest. */
export function renderOpenAlarms(statuses, isDisconnected) {
  const getPriority = (alarm) => 2 * isUnacknowledged(alarm) + (alarm.level === "critical");
  const alarms = statuses
    .flatMap((status) => status.alarms)
    .sort((a, b) => getPriority(b) - getPriority(a) || b.time - a.time);
  reconcileChildren(getById("open-alarms"), alarms.slice(0, MAX_LISTED_ALARMS), {
    getKey: (alarm) => `${alarm.rig}/${alarm.id}`,
    create: () => cloneTemplate("open-alarm"),
    update(item, alarm) {
      const isAcknowledged = !isUnacknowledged(alarm);
      const time = formatDateTime(alarm.time);
      item.className = alarm.level;
      setFields(item, {
        heading: formatAlarmHeading(alarm),
        message: alarm.message,
        time: isAcknowledged ? `Acknowledged by ${alarm.by}, ${time}` : time,
      });
      const options = { subject: alarm.message, body: { alarm_id: alarm.id } };
      Object.assign(item.querySelector(".acknowledge"), {
        hidden: isAcknowledged,
        disabled: isDisconnected,
        onclick: () => openCommandDialog(alarm.rig, "ack", options),
      });
      Object.assign(item.querySelector(".capture"), {
        hidden: !isArticleAlarm(alarm),
        disabled: isDisconnected,
        onclick: (event) => downloadCapture(event.target, alarm.rig, alarm.id),
      });
    },
  });
}
