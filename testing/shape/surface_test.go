package shape

import (
	"flag"
	"fmt"
	"go/ast"
	"go/token"
	"go/types"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "add new names to surface.txt")

// TestSurface never removes a line: one that has gone is a break for some user.
func TestSurface(t *testing.T) {
	const record = "surface.txt"
	text, err := os.ReadFile(record)
	if err != nil {
		t.Fatal(err)
	}
	recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	present := slices.Concat(declarations(t), commandLines(t))
	for _, line := range recorded {
		if !slices.Contains(present, line) {
			t.Errorf("gone or changed: %s", line)
		}
	}
	for _, line := range present {
		if !slices.Contains(recorded, line) && !*update {
			t.Errorf("new, and so for ever; if it must be public, run this test with -update: %s", line)
		}
	}
	if *update {
		all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(recorded, present))))
		if err := os.WriteFile(record, []byte(strings.Join(all, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

// declarations lists what public packages export, and the environment variables that anything reads.
func declarations(t *testing.T) []string {
	_, packages := sources(t)
	lines, variable := map[string]bool{}, regexp.MustCompile(`^"DDP_[A-Z_]+"$`)
	for folder, files := range packages {
		isPublic := !strings.Contains("/"+folder+"/", "/internal/")
		for _, file := range files {
			for _, declaration := range file.Decls {
				for _, line := range exported(declaration) {
					lines[folder+": "+line] = isPublic && file.Name.Name != "main"
				}
			}
			for node := range ast.Preorder(file) {
				if literal, ok := node.(*ast.BasicLit); ok && variable.MatchString(literal.Value) {
					lines["environment: "+strings.Trim(literal.Value, `"`)] = true
				}
			}
		}
	}
	maps.DeleteFunc(lines, func(_ string, public bool) bool { return !public })
	return slices.Collect(maps.Keys(lines))
}

// signature prints a list's types without its names, which callers never see.
func signature(list *ast.FieldList) string {
	var parts []string
	for i := 0; list != nil && i < len(list.List); i++ {
		field := list.List[i]
		parts = append(parts, slices.Repeat([]string{types.ExprString(field.Type)}, max(1, len(field.Names)))...)
	}
	return strings.Join(parts, ", ")
}

func exported(declaration ast.Decl) (lines []string) {
	if f, ok := declaration.(*ast.FuncDecl); ok {
		name := f.Name.Name
		if f.Recv != nil {
			name = signature(f.Recv) + "." + name
		}
		if f.Type.TypeParams != nil {
			name += "[" + signature(f.Type.TypeParams) + "]"
		}
		if f.Name.IsExported() && ast.IsExported(strings.TrimPrefix(name, "*")) {
			lines = append(lines, fmt.Sprintf("func %s(%s) (%s)", name, signature(f.Type.Params), signature(f.Type.Results)))
		}
		return lines
	}
	group := declaration.(*ast.GenDecl)
	for _, spec := range group.Specs {
		switch spec := spec.(type) {
		case *ast.ValueSpec:
			for i, name := range spec.Names {
				line := group.Tok.String() + " " + name.Name
				if group.Tok == token.CONST && i < len(spec.Values) {
					if literal, ok := spec.Values[i].(*ast.BasicLit); ok {
						line += " = " + literal.Value
					}
				}
				if name.IsExported() {
					lines = append(lines, line)
				}
			}
		case *ast.TypeSpec:
			if spec.Name.IsExported() {
				lines = append(append(lines, "type "+spec.Name.Name), fields(spec)...)
			}
		}
	}
	return lines
}

func fields(spec *ast.TypeSpec) (lines []string) {
	structure, ok := spec.Type.(*ast.StructType)
	if !ok {
		return nil
	}
	for _, field := range structure.Fields.List {
		for _, name := range field.Names {
			if name.IsExported() {
				lines = append(lines, fmt.Sprintf("field %s.%s %s", spec.Name, name, types.ExprString(field.Type)))
			}
		}
	}
	return lines
}

// commandLines asks the built programs for their commands and flags, through --help.
func commandLines(t *testing.T) (lines []string) {
	bin := t.TempDir()
	if out, err := exec.Command("go", "build", "-o", bin, root+"/cmd/...").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	commands, flags := regexp.MustCompile(`(?s)Available Commands:\n(.*?)\n\n`), regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[\w-]+)`)
	var visit func(words ...string)
	visit = func(words ...string) {
		help, err := exec.Command(filepath.Join(bin, words[0]), slices.Concat(words[1:], []string{"--help"})...).Output()
		if err != nil {
			t.Fatalf("%v: %v", words, err)
		}
		for _, match := range flags.FindAllSubmatch(help, -1) {
			lines = append(lines, fmt.Sprintf("command: %s %s", strings.Join(words, " "), match[1]))
		}
		for _, list := range commands.FindAllSubmatch(help, -1) {
			for line := range strings.Lines(string(list[1])) {
				if name := strings.Fields(line)[0]; name != "help" && name != "completion" {
					visit(append(slices.Clip(words), name)...)
				}
			}
		}
	}
	visit("ddptrain")
	visit("ddprun")
	return lines
}
