// A conversation with the model. Each reply shows its tokens and its exact cost.

import { get, send } from "../shared/api.js";
import { h, nodes } from "../shared/dom.js";
import { Field } from "../shared/field.js";
import { count } from "../shared/format.js";
import { fractional, wholeNumber } from "../shared/inputs.js";
import { exact } from "../shared/money.js";
import { session } from "../shared/session.js";
import { actions, button, labelled, link, note, options } from "../shared/widgets.js";
import { chunks, recordOf } from "./chat.js";

const tokensText = (usage) =>
  `${count(usage.prompt_tokens)} prompt and ${count(usage.completion_tokens)} output tokens`;

async function billOf(requestId, usage) {
  if (!session.key.scopes.includes("usage")) return [usage && `${tokensText(usage)}. `, "This key may not see costs."];
  const record = await recordOf(requestId);
  const details = link(`/requests/${requestId}`, "Details");
  return record
    ? [`${tokensText(record)} · ${record.cost === null ? "no charge" : exact(record.cost)} · `, details]
    : ["The cost is not known yet. ", details];
}

// Streams a reply into `log`, and gives its text. Its bill is filled in later.
async function streamReply(log, body, signal) {
  const [reasoning, content, footer] = [h("p.quiet"), h("p"), h("div.quiet")];
  const element = log.appendChild(h("div.message", { "aria-busy": "true" }, reasoning, content, footer));
  let requestId = null;
  let usage = null;
  let ending = "";
  try {
    const reply = await send("POST", "v1/chat/completions", {
      body: { ...body, stream: true, stream_options: { include_usage: true } },
      signal,
    });
    requestId = reply.headers.get("x-request-id");
    for await (const chunk of chunks(reply)) {
      const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      reasoning.append(...nodes(delta.reasoning_content ?? delta.reasoning));
      content.append(...nodes(delta.content));
      if (isAtEnd) log.scrollTop = log.scrollHeight;
      if (finish_reason === "length") ending = "Cut short by a limit. ";
      usage = chunk.usage ?? usage;
    }
  } catch (failure) {
    if (signal.aborted) ending = "Stopped. ";
    else footer.before(h("p.problem", { role: "alert" }, failure.message));
  }
  element.removeAttribute("aria-busy");
  footer.append(ending);
  if (requestId) billOf(requestId, usage).then((bill) => footer.append(...nodes(bill)));
  return content.textContent;
}

function settingsForm() {
  const model = h("select");
  const system = h("textarea", { rows: 4, placeholder: "Optional" });
  const fields = [
    new Field({ name: "max_tokens", label: "Most output tokens", kind: wholeNumber(1), value: 512, empty: "No limit" }),
    new Field({ name: "temperature", label: "Temperature", kind: fractional({ max: "2" }), empty: "The model's own" }),
  ];
  const noModel = h("p.problem", { role: "alert", hidden: true }, "None of the models that this key may use can chat.");
  async function listModels() {
    const models = (await get("v1/models")).data.filter((each) => each.can_chat);
    model.replaceChildren(...options(models.map(({ id, parent }) => [id, parent ? `${id} (on ${parent})` : id])));
    noModel.hidden = models.length > 0;
  }
  listModels().catch(() => {}); // sending a message tries again, and reports a failure

  // Null if a field is wrong, or there is no model.
  async function read(messages) {
    const body = { messages: [...nodes(system.value && { role: "system", content: system.value }), ...messages] };
    for (const field of fields) {
      try {
        field.showHint();
        body[field.name] = field.read();
      } catch (error) {
        field.showError(error.message);
        field.control.focus();
        return null;
      }
    }
    if (!model.value) await listModels().catch(() => {});
    return noModel.hidden ? { ...body, model: model.value } : null;
  }

  for (const field of fields) field.showEmpty();
  return {
    read,
    element: h(
      "div.card.settings",
      labelled("Model", model),
      noModel,
      labelled("System prompt", system),
      fields.map((field) => field.element),
    ),
  };
}

export function playground() {
  const settings = settingsForm();
  const log = h("div.log", { role: "log", "aria-label": "Conversation", tabindex: 0 });
  const input = h("textarea", { rows: 3, placeholder: "Enter sends. Shift+Enter starts a new line.", onkeydown });
  const sendButton = h("button.primary", "Send");
  const stopButton = button("Stop", () => running?.abort(), { hidden: true });
  let messages = [];
  let running = null;

  function setRunning(controller) {
    running = controller;
    if ([sendButton, stopButton].includes(document.activeElement)) input.focus();
    sendButton.hidden = Boolean(running);
    stopButton.hidden = !running;
  }

  function onkeydown(event) {
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) onsubmit(event);
  }

  async function onsubmit(event) {
    event.preventDefault();
    const question = { role: "user", content: input.value };
    if (running || !question.content.trim()) return;
    const conversation = messages;
    setRunning(new AbortController());
    const body = await settings.read([...conversation, question]);
    if (body) {
      input.value = "";
      log.appendChild(h("div.message.own", h("p", question.content))).scrollIntoView({ block: "nearest" });
      const content = await streamReply(log, body, running.signal);
      if (content) conversation.push(question, { role: "assistant", content });
      else if (conversation === messages) input.value ||= question.content;
    }
    setRunning(null);
  }

  function clear() {
    running?.abort();
    messages = [];
    log.replaceChildren();
  }

  addEventListener("hashchange", () => running?.abort(), { once: true });
  return [
    note("Requests from here are billed like any others. The conversation is forgotten when you leave this page."),
    h(
      "div.playground",
      h(
        "div.card.chat",
        log,
        h(
          "form",
          { onsubmit },
          labelled("Message", input),
          actions(button("New conversation", clear), stopButton, sendButton),
        ),
      ),
      settings.element,
    ),
  ];
}
