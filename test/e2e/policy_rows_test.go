//go:build e2e

package e2e

import "strings"

// row is one or two policies' specs, and the probes that they must allow and deny.
type row struct {
	name, first, second string
	allowed, denied     string
}

// Beginnings of specs, and peers. The rows isolate only n1's pods, so that they also hold where n2 runs Flannel.
const (
	toServer      = "podSelector: {matchLabels: {app: server}}, "
	fromServer    = toServer + "policyTypes: [Egress], "
	fromNeighbour = "podSelector: {matchLabels: {app: neighbour}}, policyTypes: [Egress], "
	sealedServer  = toServer + "policyTypes: [Ingress, Egress]"

	clients    = "{podSelector: {matchLabels: {app: client}}}"
	servers    = "{podSelector: {matchLabels: {app: server}}}"
	neighbours = "{podSelector: {matchLabels: {app: neighbour}}}"
	blueTeam   = "{namespaceSelector: {matchLabels: {team: blue}}}"
	// These have the nodes, and leave out the host outside.
	underlayButOutside = `{ipBlock: {cidr: 172.30.0.0/24, except: [172.30.0.16/28]}}, {ipBlock: {cidr: "fd00:30::/64", except: ["fd00:30::20/124"]}}`
)

// byExpression is a rule for a port, whose peers are the namespace's pods that match.
func byExpression(port, selector string) string {
	return "{ports: [{port: " + port + "}], from: [{podSelector: {" + selector + "}}]}"
}

var semantics = []row{
	{
		name:    "no policy",
		first:   selectsNobody,
		allowed: "client server 80, stranger server 81/udp, n2 server 80, server outside 81, server n1 81, server kubernetes 443, client server ping",
	},
	{
		name:    "no rules, and the own node always passes",
		first:   toServer + "policyTypes: [Ingress]",
		allowed: "n1 server 80, n1 server 81/udp, n1 service 80, server client 80, server neighbour 81/udp, client neighbour 80",
		denied:  "client server 80, neighbour server 80, neighbour server 81/udp, n2 server 80, outside n1 8080, neighbour n1 8080, client server ping",
	},
	{
		name:    "empty lists, with the types left to their default",
		first:   toServer + "ingress: [], egress: []",
		allowed: "server client 80, server outside 81",
		denied:  "client server 80, neighbour server 80",
	},
	{
		name:    "an egress rule brings both types",
		first:   toServer + "egress: [{to: [" + clients + "]}]",
		allowed: "server client 80",
		denied:  "server neighbour 80, client server 80",
	},
	{
		name:    "rules of an unlisted direction",
		first:   fromServer + "ingress: [{from: [" + clients + "]}], egress: []",
		allowed: "neighbour server 80, stranger server 81/udp",
		denied:  "server client 80, server neighbour 81/udp, server outside 81, server n1 81, server n2 81, server client 53/udp, server kubernetes 443",
	},
	{
		name:    "an empty selector has the namespace's pods",
		first:   "podSelector: {}, ingress: [{from: [{podSelector: {}}]}]",
		allowed: "client server 80, server neighbour 80, server stranger 80",
		denied:  "stranger server 80, stranger neighbour 80, outside n1 8080",
	},
	{
		name:    "the empty rule",
		first:   sealedServer + ", ingress: [{}], egress: [{}]",
		second:  sealedServer,
		allowed: "stranger server 81/udp, outside n1 8080, n2 server 80, client server ping, server outside 81, server n1 81",
	},
	{
		name:    "peers and ports within a rule, and the union of rules and policies",
		first:   toServer + "ingress: [{from: [" + clients + ", " + neighbours + "], ports: [{port: 81}, {port: 82}]}, {from: [" + blueTeam + "], ports: [{port: 83}]}]",
		second:  toServer + "ingress: [{from: [" + clients + "], ports: [{port: 84}]}]",
		allowed: "client server 81, neighbour server 82, stranger server 83, client server 84",
		denied:  "client server 83, stranger server 81, neighbour server 84",
	},
	{
		name:    "both sides must allow",
		first:   toServer + "ingress: [{ports: [{port: 81}, {port: 82}]}]",
		second:  fromNeighbour + "egress: [{to: [], ports: [{port: 82}, {port: 83}]}]",
		allowed: "neighbour server 82, neighbour outside 83",
		denied:  "neighbour server 81, neighbour server 83",
	},
	{
		name:    "no peers, or no ports",
		first:   toServer + "ingress: [{from: [], ports: [{port: 80}]}, {from: [" + clients + "], ports: []}]",
		allowed: "outside n1 8080, n2 server 80, stranger server 80, client server 83, client server 84/udp, client server ping",
		denied:  "stranger server 81, stranger server ping",
	},
	{
		name: "namespace selectors",
		first: toServer + "ingress: [{from: [{namespaceSelector: {}}], ports: [{port: 80}]}, {from: [" + blueTeam + "], ports: [{port: 81}]}, " +
			"{from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}}], ports: [{port: 82}]}]",
		allowed: "client server 80, stranger server 80, stranger server 81, client server 82",
		denied:  "outside n1 8080, n2 server 80, client server 81, stranger server 82",
	},
	{
		name: "both selectors in one peer, and in two",
		first: toServer + "ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: neighbour}}}], ports: [{port: 81}]}, " +
			"{from: [" + blueTeam + ", " + clients + "], ports: [{port: 82}]}, {from: [" + neighbours + "], ports: [{port: 83}]}]",
		allowed: "neighbour server 81, stranger server 81, stranger server 82, client server 82, neighbour server 83",
		denied:  "client server 81, neighbour server 82, stranger server 83",
	},
	{
		name: "expressions",
		first: toServer + "ingress: [" + strings.Join([]string{
			byExpression("81", "matchExpressions: [{key: tier, operator: In, values: [front, side]}]"),
			byExpression("82", "matchExpressions: [{key: tier, operator: NotIn, values: [front]}]"),
			byExpression("83", "matchExpressions: [{key: tier, operator: Exists}]"),
			byExpression("84", "matchExpressions: [{key: tier, operator: DoesNotExist}]"),
			byExpression("80", "matchLabels: {app: client}, matchExpressions: [{key: tier, operator: Exists}]"),
		}, ", ") + "]",
		allowed: "neighbour server 81, client server 82, neighbour server 83, client server 84",
		denied:  "client server 81, neighbour server 82, client server 83, neighbour server 84, client server 80, neighbour server 80",
	},
	{
		name: "blocks",
		first: fromServer + "egress: [{to: [" + underlayButOutside + "], ports: [{port: 81}]}, {to: [" + underlayButOutside + ", $outside], ports: [{port: 82}]}, " +
			"{to: [{ipBlock: {cidr: 0.0.0.0/0}}], ports: [{port: 83}]}, {to: [$client], ports: [{port: 84}]}]",
		allowed: "server n1 81, server n2 81, server outside 82, server outside 83 v4, server client 84",
		denied:  "server outside 81, server client 81, server outside 83 v6, server stranger 84",
	},
	{
		name:    "protocols",
		first:   toServer + "ingress: [{from: [" + clients + "], ports: [{port: 81}, {protocol: UDP, port: 82}, {protocol: SCTP, port: 83}]}, {from: [" + neighbours + "], ports: [{protocol: UDP}]}]",
		allowed: "client server 81, client server 82/udp, neighbour server 53/udp, neighbour server 84/udp",
		denied:  "client server 81/udp, client server 82, client server 83, client server 83/udp, neighbour server 84, neighbour server ping",
	},
	{
		name:    "a range of ports",
		first:   toServer + "ingress: [{ports: [{port: 81, endPort: 83}]}]",
		allowed: "client server 81, client server 82, client server 83",
		denied:  "client server 80, client server 84, client server 82/udp",
	},
	{
		name:    "named ports",
		first:   sealedServer + ", ingress: [{from: [" + clients + "], ports: [{port: web}]}, {ports: [{port: missing}, {port: web, protocol: UDP}]}], egress: [{ports: [{port: web}]}]",
		allowed: "client server 80, server client 80, server neighbour 80, server stranger 81",
		denied:  "client server 81, neighbour server 80, client server 80/udp, server client 81, server stranger 80, server outside 80",
	},
	{
		name:    "replies and errors, and a pod's traffic to itself",
		first:   sealedServer + ", ingress: [{from: [" + clients + "]}], egress: [{to: [" + neighbours + "]}]",
		allowed: "client server 81, client server 81/udp, client server 99/udp, server neighbour 81/udp, server neighbour 99/udp, server server 81, server service 80",
		denied:  "server client 81/udp, neighbour server 99/udp",
	},
	{
		name:    "a pod on the host's network is its node",
		first:   sealedServer + ", ingress: [{from: [" + clients + "]}, {from: [$tunnel], ports: [{port: 82}]}], egress: [{to: [" + clients + "]}, {to: [$n2], ports: [{port: 82}]}]",
		second:  "podSelector: {matchExpressions: [{key: extra, operator: Exists}]}, policyTypes: [Ingress, Egress]",
		allowed: "n2 server 82, server n2 82, neighbour n2 81, n2 neighbour 81",
		denied:  "n2 server 81, server n2 81",
	},
	{
		name:    "a Service's backend and a client's own address count",
		first:   toServer + "ingress: [{from: [" + clients + ", " + neighbours + ", $outside], ports: [{port: 80}]}]",
		second:  fromNeighbour + "egress: [{to: [" + servers + "], ports: [{port: 80}]}]",
		allowed: "client service 80, neighbour service 80, neighbour n1 30080, neighbour n1 8080, outside n1 8080, outside n1 30080",
		denied:  "stranger service 80, n2 service 80, outside n2 30080",
	},
	{
		name:    "a Service's own address never counts, and another node's masquerade does",
		first:   toServer + "ingress: [{from: [$tunnel, " + neighbours + "]}]",
		second:  fromNeighbour + "egress: [{to: [$service, $n1]}]",
		allowed: "outside n2 30080, n2 service 80, neighbour n1 81",
		denied:  "neighbour service 80, neighbour n1 30080, outside n1 30080",
	},
}
