// Package suite drives a broker with amqp091-go. Run it with tests/amqp/run.py.
package suite

import (
	"crypto/rand"
	"net/http"
	"os"
	"reflect"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	deadline        = 30 * time.Second
	restartDeadline = 240 * time.Second
)

func unique() string {
	return "go-" + rand.Text()[:12]
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value, isOpen := <-from:
		if !isOpen {
			t.Fatal("the channel closed")
		}
		return value
	case <-time.After(deadline):
		t.Fatalf("nothing arrived in %v", deadline)
		panic("unreachable")
	}
}

func dial(t *testing.T, config amqp.Config) *amqp.Connection {
	t.Helper()
	connection, err := amqp.DialConfig(os.Getenv("AMQP_URL"), config)
	check(t, err)
	t.Cleanup(func() { connection.Close() })
	return connection
}

// confirming opens a channel in confirm mode.
func confirming(t *testing.T, connection *amqp.Connection) *amqp.Channel {
	t.Helper()
	channel, err := connection.Channel()
	check(t, err)
	check(t, channel.Confirm(false))
	return channel
}

func open(t *testing.T) *amqp.Channel {
	t.Helper()
	return confirming(t, dial(t, amqp.Config{}))
}

func privateQueue(t *testing.T, channel *amqp.Channel, arguments amqp.Table) string {
	t.Helper()
	queue, err := channel.QueueDeclare("", false, false, true, false, arguments)
	check(t, err)
	return queue.Name
}

func consume(t *testing.T, channel *amqp.Channel, queue string, autoAck bool) <-chan amqp.Delivery {
	t.Helper()
	deliveries, err := channel.Consume(queue, "", autoAck, false, false, false, nil)
	check(t, err)
	return deliveries
}

// send publishes a mandatory message through the default exchange.
func send(t *testing.T, channel *amqp.Channel, key string, message amqp.Publishing) *amqp.DeferredConfirmation {
	t.Helper()
	confirm, err := channel.PublishWithDeferredConfirm("", key, true, false, message)
	check(t, err)
	return confirm
}

func text(body string) amqp.Publishing {
	return amqp.Publishing{Body: []byte(body), DeliveryMode: amqp.Persistent}
}

func isAcked(t *testing.T, confirm *amqp.DeferredConfirmation) bool {
	t.Helper()
	select {
	case <-confirm.Done():
	case <-time.After(deadline):
		t.Fatalf("publish %d was not confirmed in %v", confirm.DeliveryTag, deadline)
	}
	return confirm.Acked()
}

func restartBroker(t *testing.T) {
	t.Helper()
	client := http.Client{Timeout: restartDeadline}
	response, err := client.Post(os.Getenv("BROKER_RESTART_URL"), "text/plain", nil)
	check(t, err)
	check(t, response.Body.Close())
	equal(t, response.StatusCode, http.StatusOK)
}
