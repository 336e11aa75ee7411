package suite

import (
	"errors"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

func TestAShorterHeartbeatIsAgreed(t *testing.T) {
	equal(t, dial(t, amqp.Config{Heartbeat: 10 * time.Second}).Config.Heartbeat, 10*time.Second)
}

func TestAmqplainLogsIn(t *testing.T) {
	login := &amqp.AMQPlainAuth{Username: "guest", Password: "guest"}
	channel := confirming(t, dial(t, amqp.Config{SASL: []amqp.Authentication{login}}))
	equal(t, isAcked(t, send(t, channel, privateQueue(t, channel, nil), text("m"))), true)
}

func TestConfirmsAndDeliveriesComeInOrder(t *testing.T) {
	const count = 1000
	channel := open(t)
	queue := privateQueue(t, channel, nil)
	confirms := channel.NotifyPublish(make(chan amqp.Confirmation, count))
	for number := range count {
		send(t, channel, queue, text(strconv.Itoa(number)))
	}
	check(t, channel.Qos(50, 0, false))
	deliveries := consume(t, channel, queue, false)
	for number := range count {
		equal(t, receive(t, confirms), amqp.Confirmation{DeliveryTag: uint64(number + 1), Ack: true})
		delivery := receive(t, deliveries)
		equal(t, string(delivery.Body), strconv.Itoa(number))
		if number%25 == 24 {
			check(t, delivery.Ack(true))
		}
	}
}

func TestAFullQueueNacks(t *testing.T) {
	channel := open(t)
	queue := privateQueue(t, channel, amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	equal(t, isAcked(t, send(t, channel, queue, text("fits"))), true)
	equal(t, isAcked(t, send(t, channel, queue, text("refused"))), false)
}

func TestAnUnroutableMessageIsReturnedBeforeItsAck(t *testing.T) {
	channel := open(t)
	returns := channel.NotifyReturn(make(chan amqp.Return, 1))
	equal(t, isAcked(t, send(t, channel, unique(), text("lost"))), true)
	equal(t, len(returns), 1)
	returned := receive(t, returns)
	equal(t, returned.ReplyCode, amqp.NoRoute)
	equal(t, string(returned.Body), "lost")
}

func TestHeadersKeepTheirGoTypes(t *testing.T) {
	channel := open(t)
	queue := privateQueue(t, channel, nil)
	headers := amqp.Table{
		"int8": int8(-1), "byte": byte(200), "int16": int16(-2), "int32": int32(3), "int64": int64(4),
		"float32": float32(0.5), "float64": 0.25, "bytes": []byte{0}, "nil": nil,
		"decimal": amqp.Decimal{Scale: 2, Value: 314}, "time": time.Unix(1_700_000_000, 0),
		"array": []any{"a", true}, "table": amqp.Table{"inner": "value"},
	}
	send(t, channel, queue, amqp.Publishing{Headers: headers})
	equal(t, receive(t, consume(t, channel, queue, true)).Headers, headers)
}

func TestDirectReplyToCarriesAReply(t *testing.T) {
	const replyTo = "amq.rabbitmq.reply-to"
	server, client := open(t), open(t)
	queue := privateQueue(t, server, nil)
	replies := consume(t, client, replyTo, true)
	send(t, client, queue, amqp.Publishing{ReplyTo: replyTo, CorrelationId: "1"})
	request := receive(t, consume(t, server, queue, true))
	answer := amqp.Publishing{CorrelationId: request.CorrelationId, Body: []byte("pong")}
	check(t, server.Publish("", request.ReplyTo, false, false, answer))
	reply := receive(t, replies)
	equal(t, []string{reply.CorrelationId, string(reply.Body)}, []string{"1", "pong"})
}

func TestADeletedQueueCancelsItsConsumer(t *testing.T) {
	channel := open(t)
	queue := privateQueue(t, channel, nil)
	cancels := channel.NotifyCancel(make(chan string, 1))
	_, err := channel.Consume(queue, "mine", false, false, false, false, nil)
	check(t, err)
	_, err = channel.QueueDelete(queue, false, false, false)
	check(t, err)
	equal(t, receive(t, cancels), "mine")
}

func TestAChannelErrorLeavesTheConnectionOpen(t *testing.T) {
	connection := dial(t, amqp.Config{})
	_, err := confirming(t, connection).QueueDeclarePassive(unique(), true, false, false, false, nil)
	var failure *amqp.Error
	equal(t, errors.As(err, &failure), true)
	equal(t, failure.Code, amqp.NotFound)
	privateQueue(t, confirming(t, connection), nil)
}

func TestARecoveringConnectionConsumesAgainAfterARestart(t *testing.T) {
	retries := &amqp.ReconnectionConfig{MaxRetryCount: 1000, RetryInterval: 200 * time.Millisecond}
	connection := dial(t, amqp.Config{Recovery: &amqp.Recovery{ReconnectionConfig: retries}})
	channel, queue := confirming(t, connection), unique()
	_, err := channel.QueueDeclare(queue, true, false, false, false, nil)
	check(t, err)
	equal(t, isAcked(t, send(t, channel, queue, text("unacked"))), true)
	deliveries := consume(t, channel, queue, false)
	equal(t, receive(t, deliveries).Redelivered, false)

	restartBroker(t)
	delivery := receive(t, deliveries)
	equal(t, string(delivery.Body), "unacked")
	equal(t, delivery.Redelivered, true)
	_, err = open(t).QueueDelete(queue, false, false, false)
	check(t, err)
}
