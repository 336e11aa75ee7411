"""Feeds an application, kills it and its brokers in the middle of transactions, and audits its output."""

import random
import signal
import time
from contextlib import closing

import confluent_kafka as ck
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from brokers import Server
from clusters import DEADLINE_S, wait_for

# With default settings, a killed application's successor can wait 45 s for the old session to expire, and
# 60 s for the old transaction to time out.
RECOVERY_S = 180
STEPS_PER_S = 100
# The input waits when it is this far ahead of the committed output, so that an outage leaves little to catch up.
MAX_BACKLOG = 60
# This is time enough for the broker to finish a request that the application sent before it was paused.
SETTLE_S = 0.5


class Application(Server):
    """`command` is called at each start. The working directory is `directory`."""

    kind = "application"

    def __init__(self, directory, command):
        super().__init__(directory)
        self._command, self._log_start = command, 0

    def command(self):
        self._log_start = self.log.stat().st_size
        return self._command()

    def serves(self):
        return True

    def send_signal(self, how):
        self._process.send_signal(how)

    def output(self):
        """What the latest process has printed."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")


def places(records):
    return {(record.partition(), record.offset()) for record in records}


class Trial:
    """Input flows whenever the trial waits for something. The application must never end by itself."""

    def __init__(self, brokers, application, workload):
        self.brokers, self.application, self.workload = brokers, application, workload
        # These settings are for the test's own clients, which should return soon after a kill.
        self.settings = {
            "bootstrap.servers": brokers.bootstrap,
            "reconnect.backoff.max.ms": 200,
            "log_level": 2,
        }
        self.partitions = range(dict(workload.topics)["output"])
        self.admin = AdminClient(self.settings)
        topics = [NewTopic(name, count) for name, count in workload.topics]
        for creation in self.admin.create_topics(topics).values():
            creation.result(DEADLINE_S)
        self.producer = ck.Producer(
            self.settings | {"enable.idempotence": True, "partitioner": "murmur2_random"}
        )
        self.reader, self.seen = self.open_reader("read_committed"), []
        self.next_step_s = self.start_s = time.monotonic()
        # The partitions and offsets at which transactions were open when the application was killed.
        self.interrupted = set()

    def close(self):
        self.application.stop(signal.SIGKILL)
        self.reader.close()

    def say(self, text):
        elapsed_s, workload = time.monotonic() - self.start_s, self.workload
        print(f"{elapsed_s:5.1f} s, at {workload.progress} of {workload.goal}: {text}")

    def open_reader(self, isolation):
        settings = {
            "group.id": "audit",
            "isolation.level": isolation,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "error",
            "fetch.wait.max.ms": 100,
        }
        reader = ck.Consumer(self.settings | settings)
        reader.assign([ck.TopicPartition("output", index, 0) for index in self.partitions])
        return reader

    def read_all(self, isolation):
        records, unfinished = [], set(self.partitions)
        with closing(self.open_reader(isolation)) as reader:
            while unfinished:
                record = reader.poll(DEADLINE_S)
                assert record is not None, f"partitions {unfinished} were not read to their ends"
                if record.error() is None:
                    records.append(record)
                else:
                    assert record.error().code() == ck.KafkaError._PARTITION_EOF
                    unfinished.discard(record.partition())
        return records

    def end_offsets(self, isolation):
        request = {ck.TopicPartition("output", one): OffsetSpec.latest() for one in self.partitions}
        answers = self.admin.list_offsets(request, isolation_level=isolation, request_timeout=5)
        return {one.partition: answer.result().offset for one, answer in answers.items()}

    def open_transactions(self):
        """The partition and offset of each first undecided record, or None while a leader is changing."""
        try:
            ends = self.end_offsets(ck.IsolationLevel.READ_UNCOMMITTED)
            stable = self.end_offsets(ck.IsolationLevel.READ_COMMITTED)
        except ck.KafkaException as error:
            self.say(f"cannot list offsets: {error}")
            self.admin.list_topics("output", DEADLINE_S)
            return None
        return {(index, offset) for index, offset in stable.items() if offset < ends[index]}

    def send_step(self):
        self.workload.send(self.producer)
        self.workload.steps += 1

    def feed(self):
        # The input does not make up for more than a moment of lost time.
        self.next_step_s = max(self.next_step_s, time.monotonic() - 0.2)
        while self.next_step_s < time.monotonic():
            self.next_step_s += 1 / STEPS_PER_S
            if self.workload.goal - self.workload.progress < MAX_BACKLOG:
                self.send_step()

    def wait_until(self, what, is_done, *, is_feeding=True, tick_s=0.02):
        """Returns the first true value of `is_done()`."""
        deadline = time.monotonic() + RECOVERY_S
        while not (value := is_done()):
            self.application.check_alive()
            self.brokers.check_alive()
            if time.monotonic() > deadline:
                self.say("giving up")
                raise TimeoutError(f"waited {RECOVERY_S} s for {what}")
            if is_feeding:
                self.feed()
            for record in self.reader.consume(1000, tick_s):
                if record.error() is None:
                    self.seen.append(record)
                    self.workload.note(record)
                else:
                    assert record.error().code() == ck.KafkaError._PARTITION_EOF
        return value

    def await_progress(self):
        """Waits for committed output from input that has not been sent yet."""
        goal = self.workload.goal + 20
        self.wait_until("new output", lambda: self.workload.progress >= goal)
        self.say("new output has been committed")

    def pause_in_transaction(self):
        """Leaves the application paused, with output on the broker that is neither committed nor aborted.

        Some transactions last only milliseconds, so the application runs in short slices until one ends in
        a transaction.
        """

        def try_pausing():
            time.sleep(random.uniform(0, 0.01))
            self.application.send_signal(signal.SIGSTOP)
            if self.open_transactions():
                time.sleep(SETTLE_S)
                if found := self.open_transactions():
                    return found
            self.application.send_signal(signal.SIGCONT)
            return None

        return self.wait_until("an open transaction", try_pausing, tick_s=0)

    def kill(self, servers):
        for server in servers:
            server.check_alive()
            assert server.stop(signal.SIGKILL) == -signal.SIGKILL
        self.say(f"killed {', '.join(server.directory.name for server in servers)}")

    def start(self):
        self.application.start()
        self.await_progress()

    def kill_broker(self, node):
        """The application outlives the kill with a transaction open."""
        self.pause_in_transaction()
        self.kill([node])
        self.application.send_signal(signal.SIGCONT)
        self.recover_from_kill()

    def kill_broker_under_load(self, node):
        """The application is not paused, so this kill can also cut off a send or a commit."""
        for _ in range(MAX_BACKLOG):
            self.send_step()
        assert self.producer.flush(DEADLINE_S) == 0
        time.sleep(random.uniform(0, 0.02))
        self.kill([node])
        self.recover_from_kill()

    def recover_from_kill(self):
        """A cluster must make progress before the killed broker returns."""
        if len(self.brokers.nodes) == 1:
            self.brokers.start()
            self.await_progress()
        else:
            self.await_progress()
            self.brokers.start()

    def kill_application(self):
        self.interrupted |= self.pause_in_transaction()
        self.kill([self.application])
        self.start()

    def kill_everything(self):
        self.interrupted |= self.pause_in_transaction()
        self.kill([self.application, *self.brokers.nodes])
        self.brokers.start()
        self.start()

    def run_faults(self):
        """Kills every broker in turn, and then the application.

        A kill of the application can cost a minute, so it happens once: alone on a single broker, and
        together with all the brokers on a cluster.
        """
        *others, last = self.brokers.nodes
        for node in others or [last]:
            self.kill_broker(node)
        self.kill_broker_under_load(last)
        if others:
            self.kill_everything()
        else:
            self.kill_application()

    def audit(self):
        """Ends the input, checks the output, and returns the places of the committed records."""
        workload = self.workload
        assert self.producer.flush(DEADLINE_S) == 0
        self.wait_until(
            "the last output", lambda: workload.progress >= workload.goal, is_feeding=False
        )
        wait_for("every transaction to end", self.open_transactions, lambda found: found == set())
        committed = self.read_all("read_committed")
        workload.check(committed)
        # The reader that ran through the kills has seen the same records.
        workload.check(self.seen)
        aborted = places(self.read_all("read_uncommitted")) - places(committed)
        self.say(f"{len(committed)} records are committed, and {len(aborted)} are aborted")
        assert self.interrupted & aborted, "no kill has left a transaction to be aborted"
        return places(committed)
