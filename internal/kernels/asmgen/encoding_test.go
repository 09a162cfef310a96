package main

import (
	"debug/elf"
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// Every word in the arm64 assembly has its instruction in a comment, for which
// GNU's assembler must give the same word.
func TestWordsAreWhatAnAssemblerMakes(t *testing.T) {
	const assembler = "aarch64-linux-gnu-as"
	if _, err := exec.LookPath(assembler); err != nil {
		t.Skipf("%s is missing; testing/arm/run installs it", assembler)
	}
	words, pattern := map[string]string{}, regexp.MustCompile(`WORD \$(\w+) // (.*)`)
	for name, source := range arm.files() {
		text, err := source()
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		for _, match := range pattern.FindAllStringSubmatch(string(text), -1) {
			if former, seen := words[match[2]]; seen && former != match[1] {
				t.Errorf("%s is both %s and %s", match[2], former, match[1])
			}
			words[match[2]] = match[1]
		}
	}
	instructions, object := slices.Sorted(maps.Keys(words)), filepath.Join(t.TempDir(), "words.o")
	command := exec.Command(assembler, "-o", object)
	command.Stdin, command.Stderr = strings.NewReader(strings.Join(instructions, "\n")+"\n"), os.Stderr
	if err := command.Run(); err != nil {
		t.Fatal(err)
	}
	file, err := elf.Open(object)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	code, err := file.Section(".text").Data()
	if err != nil || len(code) != 4*len(instructions) || len(code) == 0 {
		t.Fatalf("%d instructions became %d bytes: %v", len(instructions), len(code), err)
	}
	for i, instruction := range instructions {
		if want := fmt.Sprintf("0x%08x", binary.LittleEndian.Uint32(code[4*i:])); words[instruction] != want {
			t.Errorf("%s is encoded as %s, want %s", instruction, words[instruction], want)
		}
	}
	t.Logf("%d different instructions", len(instructions))
}
