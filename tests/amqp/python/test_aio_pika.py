"""aio-pika, which turns on confirms and `mandatory` by default, and keeps many publishes in flight."""

import asyncio
import functools

import aio_pika
import pytest
from aio_pika.exceptions import ChannelNotFoundEntity, DeliveryError, PublishError
from aio_pika.patterns import RPC
from harness import DEADLINE_S, RESTART_DEADLINE_S, URL, numbered, restart_broker, unique


def in_event_loop(test):
    @functools.wraps(test)
    def run():
        asyncio.run(asyncio.wait_for(test(), DEADLINE_S))

    return run


def send(channel, key, body):
    message = aio_pika.Message(body.encode(), delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
    return channel.default_exchange.publish(message, key)


@in_event_loop
async def test_concurrent_publishes_are_confirmed_and_consumed():
    async with await aio_pika.connect(URL) as connection:
        channel, received = await connection.channel(), []
        await channel.set_qos(prefetch_count=20)
        queue = await channel.declare_queue(unique(), durable=True, auto_delete=True)
        await asyncio.gather(*(send(channel, queue.name, body) for body in numbered(300)))
        async with queue.iterator() as messages:
            async for message in messages:
                await message.ack()
                received.append(message.body.decode())
                if len(received) == 300:
                    break
        assert sorted(received, key=int) == numbered(300)


@in_event_loop
async def test_returns_fail_only_their_own_publishes():
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel(on_return_raises=True)
        queue = await channel.declare_queue(unique(), exclusive=True)
        publishes = [send(channel, key, "m") for key in [queue.name, unique()] * 50]
        results = await asyncio.gather(*publishes, return_exceptions=True)
        assert [isinstance(result, PublishError) for result in results] == [False, True] * 50
        assert (await queue.declare()).message_count == 50


@in_event_loop
async def test_a_nack_fails_the_publish():
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel()
        arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
        queue = await channel.declare_queue(exclusive=True, arguments=arguments)
        await send(channel, queue.name, "fits")
        with pytest.raises(DeliveryError):
            await send(channel, queue.name, "refused")


@in_event_loop
async def test_a_missing_queue_raises_its_own_exception():
    async with await aio_pika.connect(URL) as connection:
        with pytest.raises(ChannelNotFoundEntity):
            await (await connection.channel()).get_queue(unique())


@in_event_loop
async def test_the_rpc_pattern_answers_concurrent_calls():
    async def square(*, number):
        return number * number

    async with await aio_pika.connect(URL) as serving, await aio_pika.connect(URL) as calling:
        server, name = await RPC.create(await serving.channel()), unique()
        await server.register(name, square, auto_delete=True)
        client = await RPC.create(await calling.channel())
        answers = await asyncio.gather(*(client.call(name, {"number": n}) for n in range(20)))
        assert answers == [number * number for number in range(20)]


def test_a_robust_connection_restores_its_consumer_after_a_restart():
    async def scenario():
        async with await aio_pika.connect_robust(URL, reconnect_interval=0.2) as connection:
            received, restored = asyncio.Queue(), asyncio.Event()
            connection.reconnect_callbacks.add(lambda *_: restored.set())
            channel = await connection.channel()
            exchange = await channel.declare_exchange(unique(), auto_delete=True)
            queue = await channel.declare_queue(unique(), exclusive=True)
            await queue.bind(exchange, "k")
            await queue.consume(received.put, no_ack=True)
            await asyncio.to_thread(restart_broker)
            await asyncio.wait_for(restored.wait(), DEADLINE_S)
            await exchange.publish(aio_pika.Message(b"after"), "k", timeout=DEADLINE_S)
            return (await asyncio.wait_for(received.get(), DEADLINE_S)).body

    assert asyncio.run(asyncio.wait_for(scenario(), RESTART_DEADLINE_S)) == b"after"
