// A consume-transform-produce loop on franz-go, which copies records with their values in upper case.
// Its arguments are the bootstrap servers, the input topic and the output topic.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	for {
		err := runSession(strings.Split(os.Args[1], ","), os.Args[2], os.Args[3])
		// franz-go gives up on a coordinator that it cannot dial, with Kafka too, and says not to use the
		// session again. Any other error ends the program.
		if _, isNetwork := errors.AsType[*net.OpError](err); !isNetwork {
			log.Fatal(err)
		}
		log.Printf("starting a new session: %v", err)
		time.Sleep(time.Second)
	}
}

// runSession copies records until an error ends the session.
func runSession(servers []string, input, output string) error {
	session, err := kgo.NewGroupTransactSession(
		kgo.SeedBrokers(servers...),
		kgo.TransactionalID("upper-case"),
		kgo.ConsumerGroup("upper-case"),
		kgo.ConsumeTopics(input),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.DefaultProduceTopic(output),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil)),
	)
	if err != nil {
		return fmt.Errorf("cannot create the session: %w", err)
	}
	defer session.Close()
	ctx := context.Background()
	for {
		fetches := session.PollFetches(ctx)
		fetches.EachError(func(topic string, partition int32, err error) {
			log.Printf("cannot fetch partition %d of %q: %v", partition, topic, err)
		})
		if err := session.Begin(); err != nil {
			return fmt.Errorf("cannot begin a transaction: %w", err)
		}
		sends := kgo.AbortingFirstErrPromise(session.Client())
		fetches.EachRecord(func(record *kgo.Record) {
			session.Produce(ctx, kgo.KeySliceRecord(record.Key, bytes.ToUpper(record.Value)), sends.Promise())
		})
		// After an abort, the session returns to the group's committed offsets by itself.
		if _, err := session.End(ctx, sends.Err() == nil); err != nil {
			return fmt.Errorf("cannot end a transaction: %w", err)
		}
	}
}
