package suite

import (
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var start = kgo.NewOffset().AtStart()

func TestABatchKeepsItsCodec(t *testing.T) {
	// In the order of their numbers on the wire.
	codecs := []kgo.CompressionCodec{
		kgo.NoCompression(), kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression(),
	}
	t.Parallel()
	for number, name := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
		t.Run(name, func(t *testing.T) {
			f := setup(t)
			f.create(1)
			texts := numbers(0, 100)
			for index := range texts {
				texts[index] += strings.Repeat("x", 1000)
			}
			f.send(records(0, texts...), kgo.ProducerBatchCompression(codecs[number]))
			got := f.read(f.reader(start), 100)
			equal(f, values(got), texts)
			for index, record := range got {
				equal(f, record.Offset, int64(index))
				equal(f, record.Attrs.CompressionType(), uint8(number))
			}
			equal(f, values(f.read(f.reader(kgo.NewOffset().At(37)), 63)), texts[37:])
		})
	}
}

func TestWeakerAcksStoreInOrder(t *testing.T) {
	f := setup(t)
	f.create(1)
	reader := f.reader(start)
	for _, acks := range []kgo.Acks{kgo.NoAck(), kgo.LeaderAck()} {
		f.send(records(0, numbers(0, 100)...), kgo.RequiredAcks(acks), kgo.DisableIdempotentWrite())
		equal(f, values(f.read(reader, 100)), numbers(0, 100))
	}
}

func TestNullsAndHeadersAreKept(t *testing.T) {
	f := setup(t)
	f.create(1)
	headers := []kgo.RecordHeader{{Key: "a", Value: []byte{0xff, 0}}, {Key: "null"}, {Key: "a", Value: []byte{}}}
	sent := []*kgo.Record{{Key: []byte("k"), Headers: headers}, {Value: []byte("v")}, {Key: []byte{}, Value: []byte{}}}
	f.send(sent)
	got := f.read(f.reader(start), 3)
	equal(f, got[0].Headers, headers)
	for index, record := range got {
		equal(f, record.Key, sent[index].Key)
		equal(f, record.Value, sent[index].Value)
		equal(f, record.Timestamp.UnixMilli(), sent[index].Timestamp.UnixMilli())
	}
}

func TestARecordIsWhereItsAnswerSays(t *testing.T) {
	f := setup(t)
	f.create(4)
	var sent []*kgo.Record
	for _, key := range numbers(0, 200) {
		sent = append(sent, kgo.KeyStringRecord(key, ""))
	}
	f.ok(f.client().ProduceSync(f.ctx, sent...).FirstErr())
	places := func(records []*kgo.Record) map[string][2]int64 {
		all := map[string][2]int64{}
		for _, record := range records {
			all[string(record.Key)] = [2]int64{int64(record.Partition), record.Offset}
		}
		return all
	}
	equal(f, places(f.read(f.reader(start), 200)), places(sent))
}

func TestOffsetsAreFoundByTime(t *testing.T) {
	f := setup(t)
	f.create(1)
	first := time.Now().Add(-time.Minute).UnixMilli()
	sent := records(0, numbers(0, 10)...)
	for index, record := range sent {
		record.Timestamp = time.UnixMilli(first + 100*int64(index))
	}
	f.send(sent[:5])
	f.send(sent[5:])
	// When no record is that late, the client gives the end.
	for after, want := range map[int64]int64{-1000: 0, 200: 2, 201: 3, 450: 5, 900: 9, 901: 10} {
		equal(f, f.offset(f.admin.ListOffsetsAfterMilli(f.ctx, first+after, f.topic)), want)
	}
	equal(f, values(f.read(f.reader(kgo.NewOffset().AfterMilli(first+650)), 3)), numbers(7, 10))
}
