package agent

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

func TestEtcdWithTLS(t *testing.T) {
	t.Parallel()
	s, dir := newLAN(t), t.TempDir()
	s.Sh(`cd %s; make() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name -keyout $name.key -out $name.crt "$@"; }
		make ca; make stranger
		make server -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:%s; make client -CA ca.crt -CAkey ca.key`, dir, nettest.LANV4)
	const url = "https://" + nettest.LANV4 + ":2479"
	s.StartEtcd("--listen-client-urls="+nettest.EtcdURL+","+url, "--client-cert-auth", "--trusted-ca-file="+dir+"/ca.crt", "--cert-file="+dir+"/server.crt", "--key-file="+dir+"/server.key")
	s.Configure(ipv4(hostGW))
	flags := func(authority, client string) []string {
		return []string{"--etcd-endpoints=" + url, "--etcd-cafile=" + dir + "/" + authority + ".crt", "--etcd-certfile=" + dir + "/" + client + ".crt", "--etcd-keyfile=" + dir + "/" + client + ".key"}
	}
	doubter, stranger := s.node().start(flags("stranger", "client")...), s.node().start(flags("ca", "stranger")...)
	n := s.node().up(flags("ca", "client")...)
	doubter.awaitUnready("certificate signed by unknown authority")
	stranger.awaitUnready("certificates")
	if keys := s.keys(); len(keys) != 1 || keys[n.key()].Lease == 0 {
		t.Errorf("etcd has %d keys, want only %s", len(keys), n.key())
	}
}

func TestEtcdWithPasswords(t *testing.T) {
	t.Parallel()
	s := newLAN(t)
	s.etcd = s.StartEtcd("--bcrypt-cost=4")
	s.Configure(ipv4(hostGW))
	for _, command := range []string{
		"user add root:top", "user grant-role root root", "user add nobody:none",
		// This role has Flannel's keys and no others.
		"role add narrow", "role grant-permission narrow read /coreos.com/network/config", "role grant-permission --prefix narrow readwrite " + subnetKeys,
		"user add flannel:secret", "user grant-role flannel narrow", "auth enable",
	} {
		s.Etcdctl(command)
	}
	a, b := s.node(), s.node()
	for _, flags := range [][]string{nil, {"--etcd-username=flannel", "--etcd-password=wrong-secret"}, {"--etcd-username=nobody", "--etcd-password=none"}} {
		a.wantStopped(flags, "--etcd-username", "give a user and password")
		expect.Lacks(t, a.agent.Log(), "wrong-secret")
	}
	a.Env = []string{"FLANNELD_ETCD_PASSWORD=secret"}
	meet(a.start("--etcd-username=flannel"), b.start("--etcd-username=root", "--etcd-password=top"))

	// etcd forgets its tokens when it restarts.
	s.etcd.Kill()
	s.StartEtcd("--bcrypt-cost=4")
	meet(a, b, s.node().start("--etcd-username=flannel", "--etcd-password=secret"))
	s.Etcdctl("--user=root:top del " + subnetKeys + a.key())
	nettest.Eventually(t, "the key to be written again", func() bool { return s.Etcdctl("--user=root:top get "+subnetKeys+a.key()) != "" })
	expect.Lacks(t, a.agent.Log(), "secret")
}

func TestPasswordThatEtcdDoesNotAskFor(t *testing.T) {
	t.Parallel()
	s := newSite(t, ipv4(hostGW))
	meet(s.node().start("--etcd-username=flannel", "--etcd-password=secret"), s.node().start())
}
