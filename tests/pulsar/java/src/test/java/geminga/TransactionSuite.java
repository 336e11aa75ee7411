package geminga;

import org.apache.pulsar.client.api.transaction.Transaction;

/** Tests whose client has connected to the transaction coordinators. */
public abstract class TransactionSuite extends Suite {
  protected TransactionSuite() {
    super(true);
  }

  protected Transaction begin() throws Exception {
    return await(client.newTransaction().build());
  }
}
