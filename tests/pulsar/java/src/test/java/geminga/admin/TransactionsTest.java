package geminga.admin;

import static java.util.concurrent.TimeUnit.HOURS;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.concurrent.ExecutionException;
import org.apache.pulsar.common.stats.PositionInPendingAckStats.State;
import org.junit.jupiter.api.Test;

/** Inspecting and aborting a transaction. */
class TransactionsTest extends AdminSuite {
  @Test
  void anOpenTransactionIsDescribedAndAborted() throws Exception {
    String topic = topic();
    var own = closeLater(clientBuilder().enableTransaction(true).build());
    var consumer = open(own.newConsumer().topic(topic).subscriptionName(SUB));
    var producer = open(own.newProducer().topic(topic).enableBatching(false));
    var acked = producer.send(bytes("acked"));
    var transaction = await(own.newTransaction().withTransactionTimeout(1, HOURS).build());
    await(consumer.acknowledgeCumulativeAsync(receive(consumer).getMessageId(), transaction));
    var sent = producer.newMessage(transaction).value(bytes("aborted")).send();
    producer.send(bytes("behind"));
    var id = transaction.getTxnID();
    var transactions = admin.transactions();

    var metadata = transactions.getTransactionMetadata(id);
    assertEquals(List.of(id.toString(), "OPEN"), List.of(metadata.txnId, metadata.status));
    assertEquals(HOURS.toMillis(1), metadata.timeoutAt);
    assertEquals(entry(sent), metadata.producedPartitions.get(topic).startPosition);
    assertEquals(entry(acked), metadata.ackedPartitions.get(topic).get(SUB).cumulativeAckPosition);
    assertEquals(entry(sent), transactions.getTransactionInBufferStats(id, topic).startPosition);
    assertEquals(
        entry(acked),
        transactions.getTransactionInPendingAckStats(id, topic, SUB).cumulativeAckPosition);
    var buffer = transactions.getTransactionBufferStats(topic);
    assertEquals(List.of("Ready", entry(acked)), List.of(buffer.state, buffer.maxReadPosition));
    assertEquals(1, buffer.ongoingTxnSize);
    assertEquals(0, transactions.getPendingAckStats(topic, SUB).ongoingTxnSize);
    long ledger = parts(sent).getLedgerId();
    assertEquals(
        State.NotInPendingAck,
        transactions.getPositionStatsInPendingAck(
                topic, SUB, ledger, parts(sent).getEntryId(), null)
            .state);

    int coordinator = (int) id.getMostSigBits();
    var coordinators = transactions.listTransactionCoordinators();
    assertEquals(coordinators.size(), transactions.getCoordinatorStats().size());
    assertTrue(coordinators.get(coordinator).getBrokerServiceUrl().startsWith("pulsar://"));
    assertTrue(transactions.getCoordinatorStatsById(coordinator).ongoingTxnSize > 0);
    awaitEquals(
        true, () -> transactions.getSlowTransactions(1, MILLISECONDS).containsKey(id.toString()));
    assertFalse(transactions.getSlowTransactions(1, HOURS).containsKey(id.toString()));

    transactions.abortTransaction(id);
    assertReceivesOnly(List.of("behind"), consumer);
    assertThrows(ExecutionException.class, () -> await(transaction.commit()));
    awaitEquals(404, () -> status(() -> transactions.getTransactionMetadata(id)));
  }
}
