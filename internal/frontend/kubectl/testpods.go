package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	utilrand "k8s.io/apimachinery/pkg/util/rand"

	"github.com/cleatnet/cleat/internal/agentapi/query"
)

const (
	// testLabel marks the namespace, and roleLabel says what a pod there is for.
	testLabel, roleLabel = "cleat.test", "cleat.test-role"
	testContainer        = "test"
	// testLifetime is when the pods end by themselves, and when a later run deletes the namespace. It matters after a kill -9.
	testLifetime = time.Hour
)

// The roles. Each node has a server, which is also its client. A policy denies all ingress to the sealed pod.
const server, sealed = "server", "sealed"

// networkTest is one run of the command test.
type networkTest struct {
	*session
	options  testOptions
	agents   []agent
	statuses map[string]reply[query.NodeStatus]
	checks   []check

	testNamespace string
	// hostPort is zero if the cluster forbids host ports.
	hostPort int32
	// servers and sealedPods have only the pods that run.
	servers, sealedPods []*corev1.Pod
	service             corev1.Service
	// dnsService names the cluster's as explain does. It is empty if there is none.
	dnsService string
}

func (t *networkTest) skip(step, format string, args ...any) {
	t.checks = append(t.checks, check{Step: step, Result: skipped, Detail: fmt.Sprintf(format, args...)})
}

func (t *networkTest) setUp(ctx context.Context) error {
	earlier, err := t.listMetadata(ctx, namespaces, metav1.ListOptions{LabelSelector: testLabel})
	if err != nil {
		return err
	}
	for _, old := range earlier {
		if time.Since(old.CreationTimestamp.Time) > testLifetime && old.DeletionTimestamp == nil && t.deleteNamespace(ctx, old.Name) == nil {
			t.notef("Deleted the namespace %s, which an earlier run has left.", old.Name)
		}
	}
	// The name is chosen here, so that an interrupted request leaves nothing unknown.
	t.testNamespace, t.hostPort = "cleat-test-"+utilrand.String(6), 20000+rand.Int32N(10000)
	if err := t.create(ctx, namespaces, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: t.testNamespace, Labels: map[string]string{
		testLabel: "true", "pod-security.kubernetes.io/enforce": "privileged", // Only that level allows a host port.
	}}}); apierrors.IsForbidden(err) {
		t.testNamespace = ""
		return fmt.Errorf("the test makes a namespace with pods, which takes more than the read-only roles: %w", err)
	} else if err != nil {
		return fmt.Errorf("make the test's namespace: %w", err)
	}
	t.service = corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: server}, Spec: corev1.ServiceSpec{
		Selector: map[string]string{roleLabel: server}, IPFamilyPolicy: new(corev1.IPFamilyPolicyPreferDualStack),
		Ports: []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt(query.TestPort)}},
	}}
	if err := cmp.Or(
		// The controller may not have made it yet, and no pod is admitted without it.
		ignoreExisting(t.create(ctx, collection{"v1", "serviceaccounts", t.testNamespace}, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}})),
		t.create(ctx, services(t.testNamespace), &t.service),
		t.create(ctx, collection{"networking.k8s.io/v1", "networkpolicies", t.testNamespace}, &networkingv1.NetworkPolicy{
			ObjectMeta: metav1.ObjectMeta{Name: sealed},
			Spec:       networkingv1.NetworkPolicySpec{PodSelector: metav1.LabelSelector{MatchLabels: map[string]string{roleLabel: sealed}}},
		}),
	); err != nil {
		return fmt.Errorf("prepare the namespace %s: %w", t.testNamespace, err)
	}
	for i, a := range t.agents {
		if t.statuses[a.node].failure != nil {
			continue
		} else if err := t.createPod(ctx, server, i); err != nil {
			return err
		} else if t.statuses[a.node].body.Agent.Policy != "enforced" {
			t.checks = append(t.checks, check{Step: stepPolicy, Result: skipped, From: a.node, Detail: "Cleat does not enforce NetworkPolicy there"})
		} else if err := t.createPod(ctx, sealed, i); err != nil {
			return err
		}
	}
	return t.awaitPods(ctx)
}

func ignoreExisting(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// createPod starts a pod beside an agent. It has that agent's image, which the node already has.
func (t *networkTest) createPod(ctx context.Context, role string, at int) error {
	a := t.agents[at]
	size := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("0"), corev1.ResourceMemory: resource.MustParse("0")}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(role, "-", at), Labels: map[string]string{roleLabel: role, "sidecar.istio.io/inject": "false"}},
		Spec: corev1.PodSpec{
			NodeName: a.node, Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			RestartPolicy: corev1.RestartPolicyNever, ActiveDeadlineSeconds: new(int64(testLifetime.Seconds())),
			TerminationGracePeriodSeconds: new(int64(1)), AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
			Containers: []corev1.Container{{
				Name: testContainer, Image: a.pod.Spec.Containers[0].Image, ImagePullPolicy: corev1.PullIfNotPresent,
				Command: []string{"/cleat", query.TestPodCommand, "serve"},
				// A node that is fully booked still admits a pod that asks for nothing.
				Resources: corev1.ResourceRequirements{Requests: size},
				SecurityContext: &corev1.SecurityContext{
					RunAsNonRoot: new(true), RunAsUser: new(int64(65534)), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
					Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
					SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
				},
			}},
		},
	}
	if role == server && t.hostPort != 0 {
		pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: query.TestPort, HostPort: t.hostPort}}
	}
	err := t.create(ctx, pods(t.testNamespace), pod)
	if refused := apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err); refused && pod.Spec.Containers[0].Ports != nil {
		t.hostPort = 0
		t.skip(stepHostPort, "the cluster refuses a pod with a host port: %v", err)
		return t.createPod(ctx, role, at)
	} else if err != nil {
		return fmt.Errorf("start a pod on %s: %w", a.node, err)
	}
	return nil
}

// awaitPods waits until each pod runs or has failed to, and records which.
func (t *networkTest) awaitPods(ctx context.Context) error {
	// A kubelet tries again within this time, and a sandbox often fails once while an agent restarts.
	const retryTime = 20 * time.Second
	started := time.Now()
	defer t.showProgress(func() string { return "Starting the test's pods" })()
	for ; pause(ctx, 250*time.Millisecond); time.Sleep(min(time.Since(started)/20, time.Second)) {
		all, err := list[corev1.Pod](ctx, t.api, pods(t.testNamespace), metav1.ListOptions{})
		warnings, eventsErr := list[corev1.Event](ctx, t.api, collection{"v1", "events", t.testNamespace}, metav1.ListOptions{FieldSelector: "type=Warning"})
		if err := cmp.Or(err, eventsErr); err != nil {
			return err
		}
		warned := map[string]string{}
		for _, event := range warnings {
			if event.Reason == "FailedCreatePodSandBox" || event.Reason == "NetworkNotReady" {
				warned[event.InvolvedObject.Name] = event.Message
			}
		}
		if time.Since(started) < t.options.startTimeout && slices.ContainsFunc(all, func(pod *corev1.Pod) bool {
			return whyNotRunning(pod) != "" && pod.Status.Phase != corev1.PodFailed && (warned[pod.Name] == "" || time.Since(started) < retryTime)
		}) {
			continue
		}
		for _, pod := range all {
			result := check{Step: stepStart, Result: passed, From: pod.Spec.NodeName}
			switch why := whyNotRunning(pod); {
			case why != "":
				result.Result, result.Detail = failed, "a pod does not start: "+cmp.Or(sandboxID.ReplaceAllString(warned[pod.Name], ""), why)
			case pod.Labels[roleLabel] == server:
				t.servers = append(t.servers, pod)
			default:
				t.sealedPods = append(t.sealedPods, pod)
			}
			t.checks = append(t.checks, result)
		}
		return nil
	}
	return ctx.Err()
}

// sandboxID matches what differs between the runtime's messages about one fault.
var sandboxID = regexp.MustCompile(`^.*for sandbox "[0-9a-f]+": `)

func (t *networkTest) deleteNamespace(ctx context.Context, name string) error {
	return t.request(http.MethodDelete, namespaces).Name(name).Do(ctx).Error()
}

// cleanUp deletes the namespace even if ctx has ended, and waits a while for its pods to go.
func (t *networkTest) cleanUp(ctx context.Context) error {
	if t.testNamespace == "" {
		return nil
	}
	detached := context.WithoutCancel(ctx)
	if err := t.deleteNamespace(detached, t.testNamespace); apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		err = fmt.Errorf("clean up: %w; run: kubectl delete namespace %s", err, t.testNamespace)
		if ctx.Err() != nil {
			t.notef("%s: %v", program, err)
		}
		return err
	}
	// The namespace's controller would wait some seconds first.
	_ = t.request(http.MethodDelete, pods(t.testNamespace)).Do(detached)
	defer t.showProgress(func() string { return "Deleting the namespace " + t.testNamespace })()
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline) && pause(ctx, 200*time.Millisecond); {
		if left, err := t.listMetadata(ctx, pods(t.testNamespace), metav1.ListOptions{}); err == nil && len(left) == 0 {
			return nil
		}
	}
	t.notef("The namespace %s is being deleted.", t.testNamespace)
	return nil
}
