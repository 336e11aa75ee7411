"""A consume-transform-produce loop on librdkafka, which copies records with their values in upper case.

Its arguments are the bootstrap servers, the input topic and the output topic. It handles errors as
librdkafka's manual says to: it repeats a retriable call, aborts when told to, and otherwise ends.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import confluent_kafka as ck

# Once the group coordinator's broker has been down, send_offsets_to_transaction can wait for ever on a
# connection that librdkafka has itself discarded, whatever timeout it is given. It does so with Kafka too.
# The loop therefore makes that call in a thread, and after this long replaces the producer.
OFFSETS_TIMEOUT_S = 5


def persist(call, *arguments):
    while True:
        try:
            return call(*arguments)
        except ck.KafkaException as error:
            if not error.args[0].retriable():
                raise
            print(f"repeating after {error}", file=sys.stderr)


def new_producer(servers):
    """Fences any earlier producer, and aborts its transaction."""
    producer = ck.Producer({"bootstrap.servers": servers, "transactional.id": "upper-case"})
    persist(producer.init_transactions)
    return producer


def send_offsets(producer, offsets, group):
    pool = ThreadPoolExecutor(1)
    sending = pool.submit(persist, producer.send_offsets_to_transaction, offsets, group)
    pool.shutdown(wait=False)
    sending.result(OFFSETS_TIMEOUT_S)


def rewind(consumer, records):
    starts = {(record.topic(), record.partition()): record.offset() for record in reversed(records)}
    for partition, start in starts.items():
        consumer.seek(ck.TopicPartition(*partition, start))


def copy(consumer, producer, records, output):
    """Sends the records' copies and commits their offsets, in one transaction."""
    producer.begin_transaction()
    for record in records:
        producer.produce(output, record.value().upper(), record.key())
    ends = {(record.topic(), record.partition()): record.offset() + 1 for record in records}
    offsets = [ck.TopicPartition(*partition, end) for partition, end in ends.items()]
    send_offsets(producer, offsets, consumer.consumer_group_metadata())
    persist(producer.commit_transaction)


def main(servers, source, output):
    producer = new_producer(servers)
    consumer = ck.Consumer(
        {
            "bootstrap.servers": servers,
            "group.id": "upper-case",
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
        }
    )
    records = []

    # The partitions' next owner starts from the committed offsets, and so reads these records again.
    def forget_records(*_):
        records.clear()

    consumer.subscribe([source], on_revoke=forget_records, on_lost=forget_records)
    while True:
        record = consumer.poll(0.1)
        if record is not None and record.error() is not None:
            print(f"cannot fetch: {record.error()}", file=sys.stderr)
        elif record is not None:
            records.append(record)
        if records and (record is None or len(records) >= 20):
            try:
                copy(consumer, producer, records, output)
            except TimeoutError:
                print("replacing the producer", file=sys.stderr)
                producer = new_producer(servers)
                rewind(consumer, records)
            except ck.KafkaException as error:
                if not error.args[0].txn_requires_abort():
                    raise
                print(f"aborting after {error}", file=sys.stderr)
                persist(producer.abort_transaction)
                rewind(consumer, records)
            records.clear()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ck.KafkaException as error:
        print(f"ending after {error}", file=sys.stderr)
        # An ordinary exit would wait for the threads that are stuck.
        os._exit(1)
