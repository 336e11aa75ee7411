// Calls to the admin API, and the credentials that go with them. Those last as long as the tab.

const KEY = "geminga-authorization";
const TIMEOUT_MS = 30_000;

export class ApiError extends Error {
  /** @param {number} status Zero if there was no answer. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasCredentials = () => sessionStorage.getItem(KEY) !== null;

/** @param {string | null} header */
export function setCredentials(header) {
  if (header === null) sessionStorage.removeItem(KEY);
  else sessionStorage.setItem(KEY, header);
}

/** @param {string} method @param {string} path @param {unknown} [body] @returns {Promise<any>} */
export async function call(method, path, body) {
  const authorization = sessionStorage.getItem(KEY);
  let response, text;
  try {
    response = await fetch(`../admin/v2/${path}`, {
      method,
      headers: authorization ? { authorization } : {},
      body: body === undefined ? null : JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw new ApiError(
      0,
      `The broker does not answer${method === "GET" ? "" : ", so the change may or may not have been made"}.`,
    );
  }
  let answer;
  try {
    answer = JSON.parse(text || "null");
  } catch {
    throw new ApiError(response.status, `The answer (${response.status}) is not the broker's.`);
  }
  if (!response.ok) throw new ApiError(response.status, answer?.reason ?? `It failed (${response.status}).`);
  return answer;
}

/** Leaves out what is null or empty. @param {string} path @param {Record<string, unknown>} [query] */
export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return call("GET", `${path}?${new URLSearchParams(given.map(([name, value]) => [name, `${value}`]))}`);
}

/** The same, with null for what the role may not see. @param {string} path @param {Record<string, unknown>} [query] */
export function getIfAllowed(path, query) {
  return get(path, query).catch((error) => {
    if (error.status === 403) return null;
    throw error;
  });
}

/** @param {string} name As in persistent://tenant/namespace/topic. */
export function topicParts(name) {
  const [domain = "", , tenant = "", namespace = "", local = ""] = name.split("/");
  return { domain: domain.replace(":", ""), tenant, namespace, local };
}

/** @param {string} name */
export const shortName = (name) => name.replace(/^persistent:\/\//, "");

/** The browser would resolve dots as steps of the path, and so call something else. @param {string[]} names */
export function pathOf(...names) {
  if (names.some((name) => /^\.{0,2}$/.test(name))) throw new Error("A name may not be empty, “.” or “..”.");
  return names.map(encodeURIComponent).join("/");
}

/** @param {string} name */
export function topicPath(name) {
  const { domain, tenant, namespace, local } = topicParts(name);
  return pathOf(domain, tenant, namespace, local);
}

/** As in Pulsar, a subscription's name is decoded twice. @param {string} topic @param {string} name */
export function subscriptionPath(topic, name) {
  return `${topicPath(topic)}/subscription/${pathOf(encodeURIComponent(name))}`;
}

/** Zero for a topic without partitions. @param {string} topic @returns {Promise<number>} */
export const partitionCount = async (topic) => (await get(`${topicPath(topic)}/partitions`)).partitions;

/** @param {string} topic */
export async function topicStats(topic) {
  const call = (await partitionCount(topic)) ? "partitioned-stats" : "stats";
  return get(`${topicPath(topic)}/${call}`, { perPartition: false, excludePublishers: true });
}
