"""Flink's Kafka sink with exactly-once, in a local cluster whose checkpoints are on disk."""

import programs

from brokers import HOST
from workloads import UpperCase


def checkpoints(home):
    """The complete checkpoints, by their numbers, which go on rising after a restore."""
    found = home.glob("checkpoints/*/chk-*/_metadata")
    return {int(path.parent.name.removeprefix("chk-")): path.parent for path in found}


def kill_between_checkpoint_and_commit(trial, home):
    """Returns the places of undecided records, which only the next process can commit.

    That process finds the producer's id and epoch in the checkpoint, and sends EndTxn on a new connection
    without InitProducerId. The brokers are killed too, so they must have kept the transaction open on disk.
    """
    # This checkpoint is far enough ahead for both tasks to find the file, and to have records to commit.
    last = max(checkpoints(home)) + 3
    (stall := home / f"stall-after-{last}").touch()
    trial.wait_until(f"checkpoint {last}", lambda: last in checkpoints(home))
    undecided = trial.pause_in_transaction()
    trial.kill([trial.application, *trial.brokers.nodes])
    stall.unlink()
    trial.brokers.start()
    trial.start()
    return undecided


def test_flink_copies_each_record_once(brokers, home, new_trial):
    def command():
        settings = [
            "execution.checkpointing.interval=1s",
            f"execution.checkpointing.dir={(home / 'checkpoints').as_uri()}",
            "parallelism.default=2",
            f"rest.bind-address={HOST}",
            f"jobmanager.bind-host={HOST}",
        ]
        if found := checkpoints(home):
            settings.append(f"execution.state-recovery.path={found[max(found)].as_uri()}")
        return [*programs.java("flink", "geminga.UpperCase"), brokers.bootstrap, *settings]

    trial = new_trial(UpperCase(), command)
    trial.start()
    trial.run_faults()
    undecided = kill_between_checkpoint_and_commit(trial, home)
    assert undecided <= trial.audit()
