//go:build geminga

package suite

import (
	"os"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

func TestScramAndOAuthWithBothVersionsOfTheHandshake(t *testing.T) {
	f := setup(t)
	with := func(mechanism sasl.Mechanism, more ...kgo.Opt) []kgo.Opt {
		return append(more, kgo.SeedBrokers(os.Getenv("SECURE_KAFKA_PLAIN")), kgo.SASL(mechanism))
	}
	bearer := oauth.Auth{Token: f.secureFile("admin.token"), Extensions: map[string]string{"namespace": "secure/ns"}}
	f.admin = kadm.NewClient(f.client(with(bearer.AsMechanism())...))
	f.create(1)
	user := kadm.UpsertSCRAM{User: "app", Mechanism: kadm.ScramSha256, Iterations: 4096, Password: "secret"}
	altered, err := f.admin.AlterUserSCRAMs(f.ctx, nil, []kadm.UpsertSCRAM{user})
	f.ok(err)
	f.ok(altered.Error())

	bare := kversion.Stable()
	bare.SetMaxKeyVersion(int16(kmsg.SASLHandshake), 0)
	for _, versions := range []*kversion.Versions{kversion.Stable(), bare} {
		for _, mechanism := range []sasl.Mechanism{
			scram.Auth{User: "app", Pass: "secret"}.AsSha256Mechanism(), bearer.AsMechanism(),
		} {
			f.send(records(0, "x"), with(mechanism, kgo.MaxVersions(versions))...)
		}
	}
	equal(f, f.offset(f.admin.ListEndOffsets(f.ctx, f.topic)), 4)
	wrong := scram.Auth{User: "app", Pass: "wrong"}.AsSha256Mechanism()
	f.refused(f.client(with(wrong)...).Ping(f.ctx), kerr.SaslAuthenticationFailed)
}
