// The admin client's calls for brokers, clusters, tenants, namespaces and policies.

package suite

import (
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func TestTheOnlyBrokerIsHealthyAndLeads(t *testing.T) {
	f := setup(t)
	f.ok(f.admin.Brokers().HealthCheck())
	active, err := f.admin.Brokers().GetActiveBrokers("standalone")
	f.ok(err)
	equal(f, active, []string{strings.TrimPrefix(adminURL, "http://")})
	leader, err := f.admin.Brokers().GetLeaderBroker()
	f.ok(err)
	equal(f, leader.ServiceURL, adminURL)
	configuration, err := f.admin.Brokers().GetRuntimeConfigurations()
	f.ok(err)
	equal(f, configuration["clusterName"], "standalone")
}

func TestTheClusterIsCalledStandalone(t *testing.T) {
	f := setup(t)
	names, err := f.admin.Clusters().List()
	f.ok(err)
	f.check(slices.Contains(names, "standalone"), "the clusters are %v", names)
	cluster, err := f.admin.Clusters().Get("standalone")
	f.ok(err)
	equal(f, cluster.BrokerServiceURL, pulsarURL)
	equal(f, f.status(failure(f.admin.Clusters().Get("missing"))), 404)
}

func TestTenantsAndNamespacesAreCreatedAndDeletedInOrder(t *testing.T) {
	f := setup(t)
	tenants, namespaces := f.admin.Tenants(), f.admin.Namespaces()
	tenant := utils.TenantData{Name: unique(), AllowedClusters: []string{"standalone"}}
	namespace := tenant.Name + "/sales"
	equal(f, f.status(namespaces.CreateNamespace(namespace)), 404)
	f.ok(tenants.Create(tenant))
	equal(f, f.status(tenants.Create(tenant)), 409)
	stored, err := tenants.Get(tenant.Name)
	f.ok(err)
	equal(f, stored.AllowedClusters, tenant.AllowedClusters)

	f.ok(namespaces.CreateNamespace(namespace))
	equal(f, f.status(namespaces.CreateNamespace(namespace)), 409)
	listed, err := namespaces.GetNamespaces(tenant.Name)
	f.ok(err)
	equal(f, listed, []string{namespace})

	equal(f, f.status(tenants.Delete(tenant.Name)), 409)
	f.ok(namespaces.DeleteNamespace(namespace))
	f.ok(tenants.Delete(tenant.Name))
	equal(f, f.status(failure(tenants.Get(tenant.Name))), 404)
}

func TestEnforcedPoliciesAreReadBack(t *testing.T) {
	f := setup(t)
	namespace, namespaces := *f.ownNamespace(), f.admin.Namespaces()
	count := 4
	creation := utils.TopicAutoCreationConfig{Allow: true, Type: utils.Partitioned, Partitions: &count}
	f.ok(namespaces.SetTopicAutoCreation(namespace, creation))
	f.ok(namespaces.SetDeduplicationStatus(namespace.String(), true))
	f.ok(namespaces.SetEncryptionRequiredStatus(namespace, true))
	f.ok(namespaces.SetSchemaValidationEnforced(namespace, true))
	f.ok(namespaces.SetIsAllowAutoUpdateSchema(namespace, false))

	stored, err := namespaces.GetTopicAutoCreation(namespace)
	f.ok(err)
	equal(f, stored, &creation)
	updates, err := namespaces.GetIsAllowAutoUpdateSchema(namespace)
	f.ok(err)
	equal(f, updates, false)
	policies, err := namespaces.GetPolicies(namespace.String())
	f.ok(err)
	yes := true
	equal(f, policies.DeduplicationEnabled, &yes)
	equal(f, []bool{policies.EncryptionRequired, policies.SchemaValidationEnforced}, []bool{true, true})
}

func TestLimitsAndGrantsAreTaken(t *testing.T) {
	f := setup(t)
	namespace, namespaces, topics := *f.ownNamespace(), f.admin.Namespaces(), f.admin.Topics()
	f.create(0)
	quota := utils.NewBacklogQuota(1_000_000, -1, utils.ProducerException)
	for name, err := range map[string]error{
		"quota":           namespaces.SetBacklogQuota(namespace.String(), quota, utils.DestinationStorage),
		"permissions":     namespaces.GrantNamespacePermission(namespace, "auditor", []utils.AuthAction{"consume"}),
		"topic producers": topics.SetMaxProducers(f.name(), 5),
		"topic consumers": topics.SetMaxConsumers(f.name(), 5),
	} {
		f.check(err == nil, "setting %s gave %v", name, err)
	}
	permissions, err := namespaces.GetNamespacePermissions(namespace)
	f.ok(err)
	equal(f, len(permissions), 1)
}
