package whereabouts

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/cleatnet/cleat/internal/cni"
)

// memoryServer is as much of an API server as the pools use, and can be rolled back in an instant. test/e2e/api has the real one.
type memoryServer struct {
	// patched is shown each object before and after a patch.
	patched func(before, after json.RawMessage)

	mu sync.Mutex
	// objects is keyed by path.
	objects map[string]json.RawMessage
	serial  int
}

// tree is a JSON object of any kind.
type tree = map[string]any

func treeOf(text json.RawMessage) (t tree) {
	_ = json.Unmarshal(text, &t)
	return t
}

// merge applies a JSON merge patch.
func merge(into, patch tree) tree {
	if into == nil {
		into = tree{}
	}
	for key, value := range patch {
		if child, nested := value.(tree); nested {
			old, _ := into[key].(tree)
			into[key] = merge(old, child)
		} else if into[key] = value; value == nil {
			delete(into, key)
		}
	}
	return into
}

func (s *memoryServer) create(at string, object tree) {
	s.serial++
	s.objects[at] = cni.JSON(merge(object, tree{"metadata": tree{"name": path.Base(at), "uid": fmt.Sprint(s.serial), "resourceVersion": fmt.Sprint(s.serial), "generation": 1}}))
}

func (s *memoryServer) list(collection, node string) (items []json.RawMessage) {
	for _, at := range slices.Sorted(maps.Keys(s.objects)) {
		if path.Base(path.Dir(at)) == collection && (node == "" || treeOf(s.objects[at])["spec"].(tree)["nodeName"] == node) {
			items = append(items, s.objects[at])
		}
	}
	return items
}

func (s *memoryServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	var body tree
	_ = json.NewDecoder(r.Body).Decode(&body)
	at := strings.TrimSuffix(r.URL.Path, "/status")
	old, exists := s.objects[at]
	switch {
	case r.Method == http.MethodPost:
		if at += "/" + body["metadata"].(tree)["name"].(string); s.objects[at] != nil {
			w.WriteHeader(http.StatusConflict)
		} else {
			s.create(at, body)
		}
	case slices.Contains([]string{"nodes", "pods", poolsResource, reservationsResource}, path.Base(at)):
		node, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Query().Get("fieldSelector"), "spec.nodeName="), ",")
		_, _ = w.Write(cni.JSON(tree{"items": s.list(path.Base(at), node)}))
	case !exists:
		w.WriteHeader(http.StatusNotFound)
	case r.Method == http.MethodDelete:
		delete(s.objects, at)
	case r.Method == http.MethodPatch:
		// The model makes one call at a time, so no version conflicts.
		now := merge(treeOf(old), body)
		if metadata := now["metadata"].(tree); string(cni.JSON(now["spec"])) != string(cni.JSON(treeOf(old)["spec"])) {
			metadata["generation"] = metadata["generation"].(float64) + 1
		}
		s.objects[at] = cni.JSON(now)
		s.patched(old, s.objects[at])
	default:
		_, _ = w.Write(old)
	}
}
