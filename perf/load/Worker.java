/** A thread that repeats a step until it is closed. */
final class Worker implements Client.Handle {
  interface Step {
    void run() throws Exception;
  }

  private final Thread thread;
  private volatile boolean isClosed;

  Worker(Step step, Client.Handle atEnd) {
    thread =
        new Thread(
            () -> {
              try {
                while (!isClosed) {
                  step.run();
                }
                atEnd.close();
              } catch (Exception error) {
                Load.fail(error);
              }
            });
    thread.start();
  }

  /** Lets the thread end after its current step, without waiting for it. */
  void stop() {
    isClosed = true;
  }

  @Override
  public void close() throws InterruptedException {
    stop();
    thread.join();
  }
}
