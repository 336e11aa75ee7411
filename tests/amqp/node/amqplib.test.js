// Drives a broker with amqplib. Run it with tests/amqp/run.py.

import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { on, once } from "node:events";
import { test } from "node:test";
import amqp from "amqplib";

const url = process.env.AMQP_URL;
assert.ok(url, "AMQP_URL is not set; use tests/amqp/run.py");

const DEADLINE = { timeout: 30_000 };
const RESTART_DEADLINE = { timeout: 240_000 };
const REPLY_TO = "amq.rabbitmq.reply-to";

const unique = () => `node-${randomUUID().slice(24)}`;
const numbered = (count) => Array.from({ length: count }, (_, index) => `${index}`);
const texts = (messages) => messages.map((message) => message.content.toString());

async function open(context) {
  const connection = await amqp.connect(url);
  context.after(() => connection.close());
  return connection.createConfirmChannel();
}

async function privateQueue(channel, options = {}) {
  return (await channel.assertQueue("", { exclusive: true, durable: false, ...options })).queue;
}

/** Starts a consumer, and returns a function that waits for its next deliveries. */
async function consume(channel, queue, options = {}) {
  const event = unique();
  const deliveries = on(channel, event);
  await channel.consume(queue, (message) => channel.emit(event, message), options);
  return async (count) => {
    const messages = [];
    while (messages.length < count) messages.push((await deliveries.next()).value[0]);
    return messages;
  };
}

test("pipelined publishes are confirmed, and delivered in order", DEADLINE, async (context) => {
  const channel = await open(context);
  const queue = await privateQueue(channel);
  for (const body of numbered(1000)) channel.sendToQueue(queue, Buffer.from(body), { persistent: true });
  await channel.waitForConfirms();
  assert.equal((await channel.checkQueue(queue)).messageCount, 1000);
  const take = await consume(channel, queue, { noAck: true });
  assert.deepEqual(texts(await take(1000)), numbered(1000));
});

test("a full queue fails the callback of the refused publish", DEADLINE, async (context) => {
  const channel = await open(context);
  const queue = await privateQueue(channel, { maxLength: 1, arguments: { "x-overflow": "reject-publish" } });
  const isAcked = () =>
    new Promise((resolve) => channel.sendToQueue(queue, Buffer.from("m"), {}, (error) => resolve(!error)));
  assert.deepEqual(await Promise.all([isAcked(), isAcked()]), [true, false]);
});

test("an unroutable mandatory message is returned", DEADLINE, async (context) => {
  const channel = await open(context);
  const returned = once(channel, "return");
  channel.publish("amq.direct", unique(), Buffer.from("lost"), { mandatory: true });
  await channel.waitForConfirms();
  const [message] = await returned;
  assert.deepEqual([message.fields.replyCode, message.content.toString()], [312, "lost"]);
});

test("direct reply-to carries a reply", DEADLINE, async (context) => {
  const [server, client] = [await open(context), await open(context)];
  const queue = await privateQueue(server);
  const requests = await consume(server, queue, { noAck: true });
  const replies = await consume(client, REPLY_TO, { noAck: true });
  client.sendToQueue(queue, Buffer.from("ping"), { replyTo: REPLY_TO, correlationId: "1" });
  const [{ properties }] = await requests(1);
  server.sendToQueue(properties.replyTo, Buffer.from("pong"), { correlationId: properties.correlationId });
  const [reply] = await replies(1);
  assert.deepEqual([reply.content.toString(), reply.properties.correlationId], ["pong", "1"]);
});

test("numbers of every width work as arguments and headers", DEADLINE, async (context) => {
  // amqplib encodes a number in the smallest type that holds it.
  const channel = await open(context);
  const queue = await privateQueue(channel, { maxLength: 100, messageTtl: 30_000, expires: 2 ** 31 });
  const headers = { byte: -1, short: 300, int: 70_000, long: 2 ** 40, real: 0.5, raw: Buffer.from([0]) };
  const content = randomBytes(300_000);
  channel.sendToQueue(queue, content, { headers });
  await channel.waitForConfirms();
  const message = await channel.get(queue, { noAck: true });
  assert.deepEqual(message.properties.headers, headers);
  assert.ok(message.content.equals(content));
});

test("a deleted queue gives its consumer null", DEADLINE, async (context) => {
  const channel = await open(context);
  const queue = await privateQueue(channel);
  const take = await consume(channel, queue);
  await channel.deleteQueue(queue);
  assert.deepEqual(await take(1), [null]);
});

test("a channel error carries its code and method", DEADLINE, async (context) => {
  const channel = await open(context);
  const failed = once(channel, "error");
  await assert.rejects(channel.checkQueue(unique()), { code: 404 });
  const [{ code, classId, methodId }] = await failed;
  assert.deepEqual([code, classId, methodId], [404, 50, 10]);
});

test("a recovering connection consumes again after a restart", RESTART_DEADLINE, async (context) => {
  const queue = unique();
  const setups = [];
  async function setup(model) {
    const channel = await model.createConfirmChannel();
    await channel.assertQueue(queue, { durable: true });
    setups.push({ channel, take: await consume(channel, queue) });
  }
  const connection = await amqp.connect(url, { recovery: { initialDelay: 100, maxDelay: 200, setup } });
  context.after(() => connection.close());
  connection.on("error", () => {});
  setups[0].channel.sendToQueue(queue, Buffer.from("unacked"), { persistent: true });
  await setups[0].channel.waitForConfirms();
  await setups[0].take(1);

  const reconnected = new Promise((resolve) => connection.once("connect", resolve));
  assert.ok((await fetch(process.env.BROKER_RESTART_URL, { method: "POST" })).ok);
  await reconnected;
  const { channel, take } = setups.at(-1);
  const [message] = await take(1);
  assert.deepEqual([message.content.toString(), message.fields.redelivered], ["unacked", true]);
  await channel.deleteQueue(queue);
});
