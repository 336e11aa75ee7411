// Finding a topic's broker: over the binary protocol, over HTTP, and behind a port mapping.

package suite

import (
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestLookupReachesEveryPartition(t *testing.T) {
	for name, url := range map[string]string{"binary": pulsarURL, "http": adminURL} {
		t.Run(name, func(t *testing.T) {
			f := setup(t)
			f.connect(url)
			f.create(3)
			partitions, err := f.client.TopicPartitions(f.topic)
			f.ok(err)
			equal(f, partitions, []string{f.partition(0), f.partition(1), f.partition(2)})
			consumer := f.subscribe(pulsar.Exclusive)
			for _, partition := range partitions {
				f.publishWith(pulsar.ProducerOptions{Topic: partition}, partition)
			}
			for _, message := range f.expectInAnyOrder(consumer, partitions...) {
				equal(f, message.Topic(), string(message.Payload()))
			}
		})
	}
}

func TestHTTPLookupReachesATopicThatDoesNotExistYet(t *testing.T) {
	f := setup(t)
	f.connect(adminURL)
	f.publish("first")
	f.expect(f.subscribe(pulsar.Exclusive), "first")
}

type byteCounter struct{ atomic.Int64 }

func (c *byteCounter) Write(bytes []byte) (int, error) {
	c.Add(int64(len(bytes)))
	return len(bytes), nil
}

// mapPort forwards a port of its own to the broker's, and counts the bytes that clients send.
func mapPort(f *fixture) (url string, sent *byteCounter) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	f.ok(err)
	f.Cleanup(func() { listener.Close() })
	sent = new(byteCounter)
	forward := func(client net.Conn) {
		defer client.Close()
		broker, err := net.Dial("tcp", strings.TrimPrefix(pulsarURL, "pulsar://"))
		if err != nil {
			return
		}
		go func() {
			defer broker.Close()
			io.Copy(broker, io.TeeReader(client, sent))
		}()
		io.Copy(client, broker)
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go forward(client)
		}
	}()
	return "pulsar://" + listener.Addr().String(), sent
}

func TestAClientWorksBehindAPortMappingAndAfterAnUnload(t *testing.T) {
	f := setup(t)
	url, sent := mapPort(f)
	f.connect(url)
	f.create(4)
	f.createSubscription()
	producer := f.producer(pulsar.ProducerOptions{})
	body := strings.Repeat("x", 50_000)
	for range 2 {
		for range 4 {
			f.send(producer, text(body))
		}
		f.ok(f.admin.Topics().Unload(f.name()))
	}
	for _, message := range f.receive(f.subscribe(pulsar.Shared), 8) {
		equal(f, string(message.Payload()), body)
	}
	// The broker's own port is reachable too, so check that the messages did not go round.
	f.check(sent.Load() > int64(8*len(body)), "the mapping carried only %d bytes", sent.Load())
}
