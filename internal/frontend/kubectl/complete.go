package kubectl

import (
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// names completes a word with the names of a collection's objects, after a prefix.
func (s *session) names(cmd *cobra.Command, c collection, prefix string) (all []string, _ cobra.ShellCompDirective) {
	if s.connect() == nil {
		objects, _ := s.listMetadata(cmd.Context(), c, metav1.ListOptions{}) // A shell has no place for an error.
		for _, object := range objects {
			all = append(all, prefix+object.Name)
		}
	}
	return all, cobra.ShellCompDirectiveNoFileComp
}

func (s *session) completeFlags(root *cobra.Command) {
	for flag, c := range map[string]collection{"namespace": namespaces, "agent-namespace": namespaces, "node": nodes} {
		_ = root.RegisterFlagCompletionFunc(flag, func(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
			return s.names(cmd, c, "")
		})
	}
	_ = root.RegisterFlagCompletionFunc("context", func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		config, _ := s.flags.ToRawKubeConfigLoader().RawConfig()
		return slices.Sorted(maps.Keys(config.Contexts)), cobra.ShellCompDirectiveNoFileComp
	})
}

// completePods completes a command's first arguments with pods.
func (s *session) completePods(arguments int) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, word string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= arguments {
			return nil, cobra.ShellCompDirectiveNoFileComp
		} else if namespace, _, qualified := strings.Cut(word, "/"); qualified {
			return s.names(cmd, pods(namespace), namespace+"/")
		}
		return s.names(cmd, pods(s.namespace()), "")
	}
}
