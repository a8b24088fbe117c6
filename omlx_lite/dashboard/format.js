export const formatCount = (value) => Math.round(value).toLocaleString("en-US");
export const formatPercent = (value) => `${value.toFixed(1)}%`;
export const joinDetails = (...details) => details.filter(Boolean).join(" · ");

const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "numeric", minute: "2-digit", second: "2-digit",
});
export const formatDateTime = (date) => DATE_TIME_FORMAT.format(new Date(date));

export function formatSize(bytes) {
  const exponent = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** exponent).toFixed(exponent ? 1 : 0)} ${["B", "KB", "MB", "GB", "TB"][exponent]}`;
}

export function formatDuration(seconds) {
  if (seconds < 1) return `${formatCount(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${formatCount(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
