// Runtime attaches or detaches a namespace, from a module that is not Cleat's.
//
//	runtime up|down NETNS
package main

import (
	"log"
	"os"

	"github.com/cleatnet/cleat/ocicni"
)

func main() {
	cni, err := ocicni.InitCNI("", "/opt/net.d", "/opt/cni/bin")
	if err != nil {
		log.Fatal(err)
	}
	pod := ocicni.PodNetwork{Name: "web", Namespace: "default", ID: "c1", NetNS: os.Args[2]}
	if os.Args[1] == "up" {
		_, err = cni.SetUpPod(pod)
	} else {
		err = cni.TearDownPod(pod)
	}
	if err != nil {
		log.Fatal(err)
	}
}
