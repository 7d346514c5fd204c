import { call, token } from "./api.js";
import { h } from "./dom.js";
import { command, field, problem } from "./widgets.js";

export function signInPage(app, refusal) {
  token.set(null);

  async function signIn(form) {
    refusal = null;
    token.set(form.elements.token.value.trim().replace(/[^!-~]/g, "?"));
    try {
      await call("v1/me");
    } catch (error) {
      token.set(null);
      throw { ...error, hint: "Paste the whole token, or make a new one as shown below." };
    }
    app.open();
  }

  return {
    title: "Sign in",
    draw: () => [
      h("h1", {}, "Sign in"),
      refusal && problem({ ...refusal, hint: "Sign in with another one." }),
      h(
        "form.row",
        { onsubmit: app.action(signIn) },
        field("Token", h("input", { name: "token", type: "password", size: 50, required: true, autofocus: true })),
        h("button.primary", {}, "Sign in"),
      ),
      h("p.soft", {}, "It is kept in this tab only. To make one, run this on the server:"),
      command("octavo token create NAME --scope admin"),
    ],
  };
}
