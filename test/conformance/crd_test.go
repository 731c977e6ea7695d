package conformance

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	api "sigs.k8s.io/network-policy-api/apis/v1beta1"
)

type object = map[string]any

func TestChartHasTheAPIsSchema(t *testing.T) {
	want, got := read(t, *apiCRD), read(t, *chartCRD)
	assert.Equal(t, want.GetName(), got.GetName())
	assert.Subset(t, got.GetAnnotations(), want.GetAnnotations())
	assert.Equal(t, essentials(want), essentials(got))
}

// essentials returns the spec of a CustomResourceDefinition, without what is only for people to read.
func essentials(crd *unstructured.Unstructured) object {
	spec, versions := crd.Object["spec"].(object), object{}
	for _, entry := range spec["versions"].([]any) {
		version := entry.(object)
		delete(version, "additionalPrinterColumns")
		normalize(version["schema"].(object)["openAPIV3Schema"].(object))
		versions[version["name"].(string)] = version
	}
	spec["versions"] = versions
	return spec
}

// normalize keeps of the validation rules only how many there are. TestChartValidatesAsTheAPIDoes has cases for each.
func normalize(schema object) {
	delete(schema, "description")
	for key, value := range schema {
		switch key {
		case "x-kubernetes-validations":
			schema[key] = len(value.([]any))
		case "required", "enum":
			slices.SortFunc(value.([]any), func(a, b any) int { return strings.Compare(a.(string), b.(string)) })
		case "items", "additionalProperties":
			normalize(value.(object))
		case "properties":
			for _, property := range value.(object) {
				normalize(property.(object))
			}
		}
	}
}

// validationCases maps the rules of a policy to whether they are valid.
func validationCases() map[string]bool {
	const pods, named, numbered = "{namespaces: {}}", "{destinationNamedPort: web}", "{tcp: {destinationPort: {number: 80}}}"
	cases := map[string]bool{}
	for peers, haveNamedPorts := range map[string]bool{
		pods: true, "{pods: {podSelector: {}}}": true, pods + ", {pods: {podSelector: {}}}": true,
		"{nodes: {}}": false, "{networks: [10.0.0.0/8]}": false, "{domainNames: [example.com]}": false, pods + ", {nodes: {}}": false,
	} {
		rule := "egress: [{action: Accept, to: [" + peers + "]%s}]"
		cases[fmt.Sprintf(rule, "")] = true
		cases[fmt.Sprintf(rule, ", protocols: ["+numbered+"]")] = true
		cases[fmt.Sprintf(rule, ", protocols: ["+named+"]")] = haveNamedPorts
		cases[fmt.Sprintf(rule, ", protocols: ["+numbered+", "+named+"]")] = haveNamedPorts
	}
	for network, valid := range map[string]bool{
		"0.0.0.0/0": true, "10.0.0.1/32": true, "fd00::/8": true,
		"10.0.0.1/8": false, "fd00::1/8": false, "10.0.0.0": false, "10.0.0.0/33": false, "010.0.0.0/8": false, "::ffff:10.0.0.0/104": false,
	} {
		cases[fmt.Sprintf("egress: [{action: Deny, to: [{networks: [%q]}]}]", network)] = valid
	}
	for _, rule := range []string{"ingress: [{from", "egress: [{to"} {
		for _, protocol := range []string{"tcp", "udp", "sctp"} {
			for end, valid := range map[int]bool{79: false, 80: false, 81: true} {
				cases[fmt.Sprintf("%s: [%s], action: Pass, protocols: [{%s: {destinationPort: {range: {start: 80, end: %d}}}}]}]",
					rule, pods, protocol, end)] = valid
			}
		}
	}
	return cases
}

func TestChartValidatesAsTheAPIDoes(t *testing.T) {
	// In a group of its own, the chart's definition can stand beside the API's.
	const chartGroup = "chart.cleat.invalid"
	chart := read(t, *chartCRD)
	chart.SetName("clusternetworkpolicies." + chartGroup)
	require.NoError(t, unstructured.SetNestedField(chart.Object, chartGroup, "spec", "group"))
	c := connect(t)
	c.define(t, read(t, *apiCRD))
	c.define(t, chart)

	for rules, valid := range validationCases() {
		for _, group := range []string{api.GroupName, chartGroup} {
			for _, version := range []string{"v1beta1", "v1alpha2"} {
				policy := parse(t, fmt.Appendf(nil, `{apiVersion: %s/%s, kind: ClusterNetworkPolicy, metadata: {name: case},
					spec: {tier: Admin, priority: 1, subject: {namespaces: {}}, %s}}`, group, version, rules))
				err := c.Create(t.Context(), policy, client.DryRunAll, client.FieldValidation("Strict"))
				if valid && err != nil || !valid && !apierrors.IsInvalid(err) {
					t.Errorf("%s/%s: %s: got %v, want valid = %t", group, version, rules, err, valid)
				}
			}
		}
	}
}
