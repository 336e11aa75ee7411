"""Native transactions that span brokers. Kafka's are in test_kafka.py."""

from pipeline import check_exactly_once


def test_each_message_is_transformed_once_while_brokers_and_programs_are_killed(new_cluster):
    with new_cluster("pipeline", 3) as cluster:
        check_exactly_once(cluster)
