// Has Porcupine judge the history of a fault run, which it reads from stdin as lines of JSON.
//
// It shares no code with the checker in fencelock-conformance. That one compares intervals, and this
// one searches for an order of the operations that a lock on one machine could have had.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"os"
	"sort"
	"time"

	"github.com/anishathalye/porcupine"
)

const timeForEachLock = 5 * time.Minute

type opinion struct {
	Checked   int      `json:"checked"`
	LeftOut   int      `json:"left_out"`
	Illegal   []string `json:"illegal"`
	Undecided []string `json:"undecided"`
}

func main() {
	ttl := flag.Duration("ttl", 2*time.Second, "the clients' ttl")
	declaredJSON := flag.String("declared", "[]", "the store's token_only_under, in JSON")
	flag.Parse()
	var declared []string
	if err := json.Unmarshal([]byte(*declaredJSON), &declared); err != nil {
		log.Fatal(err)
	}
	run, err := readHistory(os.Stdin)
	if err != nil {
		log.Fatal(err)
	}

	result := opinion{Illegal: []string{}, Undecided: []string{}}
	result.LeftOut = run.leaveOutExposed(declared, ttl.Nanoseconds())
	result.Checked = len(run.guards)
	for name, operations := range run.operationsByLock() {
		switch porcupine.CheckOperationsTimeout(fencedLock, operations, timeForEachLock) {
		case porcupine.Illegal:
			result.Illegal = append(result.Illegal, name)
		case porcupine.Unknown:
			result.Undecided = append(result.Undecided, name)
		}
	}
	sort.Strings(result.Illegal)
	if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
		log.Fatal(err)
	}
}
