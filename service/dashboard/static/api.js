// Calls the API. A refusal is thrown as the problem that the server sent.

export const token = {
  get: () => sessionStorage.getItem("octavo-token"),
  set: (value) => (value ? sessionStorage.setItem("octavo-token", value) : sessionStorage.removeItem("octavo-token")),
};

// A template tag: each value is one part of the path.
export const route = (texts, ...values) => "v1/" + String.raw(texts, ...values.map(encodeURIComponent));

export function query(values) {
  const text = new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

const headers = () => (token.get() ? { Authorization: `Bearer ${token.get()}` } : {});
const unreachable = { code: "server_unreachable", message: "The server does not answer.", hint: "This page keeps trying." };

export async function request(path, method = "GET", body = undefined) {
  const response = await fetch(path, { method, headers: headers(), body: body && JSON.stringify(body) }).catch(() => {
    throw unreachable;
  });
  if (!response.ok) throw await response.json().catch(() => unreachable);
  return response;
}

export const call = async (...details) => (await request(...details)).json();

export async function firstItems(path, filters, count) {
  const items = [];
  let cursor = null;
  do {
    const page = await call(path + query({ ...filters, cursor, limit: Math.min(count - items.length, 500) }));
    items.push(...page.items);
    cursor = page.next;
  } while (cursor && items.length < count);
  return { items, hasMore: Boolean(cursor) };
}

// A plain link could not carry the token.
export async function download(path) {
  const response = await request(path);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = response.headers.get("Content-Disposition").split('"')[1];
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// fetch cannot tell how far an upload is.
export function upload(path, form, onProgress) {
  const sending = new XMLHttpRequest();
  const done = new Promise((resolve, reject) => {
    sending.responseType = "json";
    sending.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    sending.onload = () => (sending.status < 300 ? resolve(sending.response) : reject(sending.response ?? unreachable));
    sending.onerror = () => reject({ ...unreachable, hint: "Check that the files are still there, and submit again." });
    sending.onabort = () => resolve(null);
  });
  sending.open("POST", path);
  for (const [name, value] of Object.entries(headers())) sending.setRequestHeader(name, value);
  sending.send(form);
  return { done, stop: () => sending.abort() };
}
