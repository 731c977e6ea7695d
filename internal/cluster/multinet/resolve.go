package multinet

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/bom"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
)

// ErrNoNetwork marks a name that leads to no network.
var ErrNoNetwork = errors.New("no such network")

// Network is a network that a pod is to be attached to.
type Network struct {
	// Name is the network's name in the pod's status.
	Name string
	List *conflist.List
	// Resource is the kind of device that it takes one of, if any.
	Resource string
	// Selection is nil for a network that the configuration gives.
	Selection *Selection
}

// Resolver finds networks by their names.
type Resolver struct {
	Config
	// Definition looks up a NetworkAttachmentDefinition. It is nil if there is no cluster.
	Definition func(agentapi.Name) (agentapi.Definition, error)
}

// Standard returns the networks that the configuration gives a pod of a namespace, the default one first.
func (r Resolver) Standard(namespace string) (networks []Network, _ error) {
	if r.ClusterNetwork == "" && len(r.Delegates) == 0 {
		return nil, cni.InvalidConfig.Errorf("clusterNetwork: it is missing, and so is delegates; set one to the pods' default network")
	} else if r.ClusterNetwork == "" {
		for i, text := range r.Delegates {
			list, err := conflist.Parse(text)
			if err != nil {
				return nil, cni.InvalidConfig.Errorf("delegates[%d]: %w", i, err)
			}
			networks = append(networks, Network{Name: list.Name, List: list})
		}
		return networks, nil
	}
	references, exempt := []string{r.ClusterNetwork}, r.SystemNamespaces
	if exempt == nil {
		exempt = []string{"kube-system"}
	}
	if !slices.Contains(exempt, namespace) {
		references = append(references, r.DefaultNetworks...)
	}
	for i, reference := range references {
		network, err := r.byReference(reference)
		if err != nil && i == 0 {
			return nil, fmt.Errorf("clusterNetwork: %w", err)
		} else if err != nil {
			return nil, fmt.Errorf("defaultNetworks[%d]: %w", i-1, err)
		}
		networks = append(networks, network)
	}
	return networks, nil
}

// byReference takes a path, or the name of a definition or of a network in confDir.
func (r Resolver) byReference(reference string) (Network, error) {
	if strings.Contains(reference, "/") {
		return fromPath(HostPath(reference))
	}
	if r.Definition != nil && objectName(reference) {
		network, err := r.defined(agentapi.Name{Namespace: r.namespace(), Name: reference})
		if !errors.Is(err, ErrNoNetwork) {
			return network, err
		}
	}
	return r.fromConfDir(reference)
}

func fromPath(path string) (Network, error) {
	if info, err := os.Stat(path); err != nil {
		return Network{}, cni.TryAgainLater.Errorf("%w: %w", ErrNoNetwork, err)
	} else if info.IsDir() {
		// The runtime's own directory has the file that led here.
		networks, _ := conflist.LoadDir(path)
		if networks = slices.DeleteFunc(networks, func(n conflist.Network) bool { return n.IsMultus() }); len(networks) == 0 {
			return Network{}, cni.TryAgainLater.Errorf("%w: %s has none that can be read", ErrNoNetwork, path)
		}
		return Network{Name: networks[0].Name, List: networks[0].List}, nil
	}
	loaded, problem := conflist.LoadFile(path)
	if problem != nil {
		return Network{}, cni.InvalidConfig.Errorf("%w", problem)
	}
	return Network{Name: loaded.Name, List: loaded.List}, nil
}

func (r Resolver) fromConfDir(name string) (Network, error) {
	networks, problems := conflist.LoadDir(r.confDir())
	if i := slices.IndexFunc(networks, func(n conflist.Network) bool { return n.Name == name }); i >= 0 {
		return Network{Name: name, List: networks[i].List}, nil
	} else if len(problems) > 0 {
		return Network{}, cni.InvalidConfig.Errorf("%w: no readable file in %s has the name %q, and %w",
			ErrNoNetwork, r.confDir(), name, problems[0])
	}
	return Network{}, cni.TryAgainLater.Errorf("%w: no definition and no file in %s has the name %q", ErrNoNetwork, r.confDir(), name)
}

func (r Resolver) defined(name agentapi.Name) (network Network, _ error) {
	definition, err := r.Definition(name)
	if errors.Is(err, agentapi.ErrMissing) {
		return network, cni.TryAgainLater.Errorf("%w: the cluster has no NetworkAttachmentDefinition %s; create it, after Cleat's deploy/crds.yaml if the kind is unknown", ErrNoNetwork, name)
	} else if err != nil {
		return network, err
	}
	if text := strings.TrimSpace(bom.Trim(definition.Config)); text == "" {
		network, err = r.fromConfDir(name.Name)
	} else if network.List, err = conflist.ParseNamed([]byte(text), name.Name); err != nil {
		err = cni.InvalidConfig.Errorf("spec.config: %w", err)
	}
	if err != nil {
		return network, fmt.Errorf("NetworkAttachmentDefinition %s: %w", name, err)
	}
	network.Name, network.Resource = name.String(), definition.Resource
	return network, nil
}

// Selections returns the networks that a pod's annotation asks for.
func (r Resolver) Selections(pod agentapi.Pod) ([]Selection, error) {
	selections, err := ParseSelections(NetworksAnnotation, pod.Annotations[NetworksAnnotation], pod.Namespace)
	for _, selection := range selections {
		err = cmp.Or(err, r.permit(NetworksAnnotation, selection, pod.Namespace))
	}
	return selections, err
}

// DefaultSelection returns the network that a pod wants in place of the default one, if any.
func (r Resolver) DefaultSelection(pod agentapi.Pod) (*Selection, error) {
	selections, err := ParseSelections(DefaultAnnotation, pod.Annotations[DefaultAnnotation], r.namespace())
	if len(selections) > 1 {
		return nil, cni.InvalidConfig.Errorf("annotation %s: it names %d networks; keep one", DefaultAnnotation, len(selections))
	} else if len(selections) == 0 {
		return nil, err
	}
	return &selections[0], r.permit(DefaultAnnotation, selections[0], pod.Namespace, r.namespace())
}

func (r Resolver) permit(annotation string, selection Selection, own ...string) error {
	global := strings.FieldsFunc(cmp.Or(r.GlobalNamespaces, "default"), func(r rune) bool { return r == ',' || r == ' ' })
	if allowed := slices.Concat(own, global); r.NamespaceIsolation && !slices.Contains(allowed, selection.Namespace) {
		return cni.InvalidConfig.Errorf("annotation %s: namespace: namespaceIsolation keeps this pod from %s/%s; it may use the networks of %s",
			annotation, selection.Namespace, selection.Name, strings.Join(allowed, ", "))
	}
	return nil
}

// NetworkFor finds the network that a selection names.
func (r Resolver) NetworkFor(selection Selection) (Network, error) {
	network, err := r.defined(agentapi.Name{Namespace: selection.Namespace, Name: selection.Name})
	network.Selection = &selection
	return network, err
}

// Auxiliary returns the plugins that follow all networks, or nil if there are none.
func (r Resolver) Auxiliary(version string) (*conflist.List, error) {
	if r.AuxiliaryCNIChainName == "" || !strings.Contains(r.ClusterNetwork, "/") {
		return nil, nil
	}
	// A list is valid only with at least one plugin, so it starts with a dummy, which is removed below.
	text := cni.Object{"name": cni.JSON(r.AuxiliaryCNIChainName), "cniVersion": cni.JSON(version),
		"plugins": json.RawMessage(`[{"type":"passthru"}]`)}
	list, err := conflist.ParseCached(cni.JSON(text), filepath.Dir(HostPath(r.ClusterNetwork)), "")
	if err != nil {
		return nil, cni.InvalidConfig.Errorf("auxiliaryCNIChainName: %w", err)
	} else if list.Plugins = list.Plugins[1:]; len(list.Plugins) == 0 {
		return nil, nil
	}
	return list, nil
}
