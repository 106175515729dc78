#include "ptx/program.h"

#include <algorithm>
#include <cctype>
#include <utility>

namespace simulator::ptx {
namespace {

#define SIMULATOR_NAME(name) #name,
constexpr std::string_view kModifierNames[] = {SIMULATOR_MODIFIERS(SIMULATOR_NAME)};
#undef SIMULATOR_NAME

constexpr Operation kControl[] = {{"bra", nullptr, Flow::kBranch},
                                  {"ret", nullptr, Flow::kExit},
                                  {"exit", nullptr, Flow::kExit},
                                  {"bar", nullptr, Flow::kBarrier},
                                  {"barrier", nullptr, Flow::kBarrier}};

constexpr std::pair<std::string_view, int> kComparisons[] = {
    {"eq", kEqual},
    {"ne", kLess | kGreater},
    {"lt", kLess},
    {"le", kLess | kEqual},
    {"gt", kGreater},
    {"ge", kGreater | kEqual},
    {"lo", kLess},
    {"ls", kLess | kEqual},
    {"hi", kGreater},
    {"hs", kGreater | kEqual},
    {"num", kLess | kEqual | kGreater},
    {"nan", kUnordered},
    {"equ", kUnordered | kEqual},
    {"neu", kUnordered | kLess | kGreater},
    {"ltu", kUnordered | kLess},
    {"leu", kUnordered | kLess | kEqual},
    {"gtu", kUnordered | kGreater},
    {"geu", kUnordered | kGreater | kEqual}};

const Operation* FindOperation(std::string_view name) {
  for (const std::span<const Operation> table :
       {ArithmeticOperations(), MemoryOperations(), WarpOperations(),
        std::span<const Operation>(kControl)}) {
    const auto found = std::ranges::find(table, name, &Operation::name);
    if (found != table.end()) return &*found;
  }
  return nullptr;
}

std::string_view TakeWord(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find_first_of(kSpace));
  text = Trim(text.substr(word.size()));
  return word;
}

// At the commas outside braces.
std::vector<std::string_view> SplitOperands(std::string_view text) {
  std::vector<std::string_view> operands;
  while (!text.empty()) {
    const size_t from = text.starts_with('{') ? text.find('}') : 0;
    const size_t comma = std::min(text.find(',', from), text.size());
    operands.push_back(Trim(text.substr(0, comma)));
    text = Trim(text.substr(std::min(comma + 1, text.size())));
  }
  return operands;
}

void ReadSuffix(std::string_view suffix, Instruction& instruction) {
  if (const std::optional<Type> type = ParseType(suffix)) {
    if (!instruction.type.bits) {
      instruction.type = *type;
    } else if (!instruction.source_type.bits) {
      instruction.source_type = *type;
    }
  }
  const auto* const modifier = std::ranges::find(kModifierNames, suffix);
  if (modifier != std::end(kModifierNames)) instruction.modifiers.set(modifier - kModifierNames);
  for (const auto& [name, outcomes] : kComparisons) {
    if (name == suffix) instruction.outcomes = outcomes;
  }
}

class Decoder {
 public:
  Decoder(const Source& source, const Symbols& globals) : source_(source), globals_(globals) {}

  Program Decode() && {
    for (const std::string_view name : kSpecialRegisters) Part(name);
    for (const Variable& parameter : source_.parameters) {
      const size_t offset = parameter.PlaceAfter(program_.parameter_bytes);
      symbols_[parameter.name] = offset;
      program_.parameters.emplace_back(offset, parameter.bytes);
    }
    shared_ = source_.shared;
    for (const std::string_view statement : Split(source_.body, ";")) Read(statement);
    PlaceSharedVariables();
    statements_.push_back("ret");
    for (const std::string_view statement : statements_) Add(statement);
    program_.registers = registers_.size();
    return std::move(program_);
  }

 private:
  // Notes labels and declarations, and keeps the instruction if there is one.
  void Read(std::string_view statement) {
    while (!(statement = Trim(statement)).empty()) {
      const std::string_view word = statement.substr(0, statement.find_first_of(kSpace));
      if (word.starts_with('{') || word.starts_with('}')) {
        statement.remove_prefix(1);
      } else if (word == ".loc") {  // It ends with its line.
        statement.remove_prefix(std::min(statement.find('\n'), statement.size()));
      } else if (word.ends_with(':')) {
        labels_[word.substr(0, word.size() - 1)] = statements_.size();
        statement.remove_prefix(word.size());
      } else {
        break;
      }
    }
    if (statement.starts_with(".shared")) {
      shared_.emplace_back(statement);
    } else if (statement.starts_with(".local")) {
      const Variable variable(statement);
      symbols_[variable.name] = variable.PlaceAfter(program_.local_bytes);
    } else if (!statement.empty() && !statement.starts_with('.')) {
      statements_.push_back(statement);
    }
  }

  // The one that is extern comes last, since the launch gives its size.
  void PlaceSharedVariables() {
    std::ranges::stable_sort(shared_, {}, &Variable::is_extern);
    for (const Variable& variable : shared_) {
      if (!Contains(source_.body, variable.name)) continue;
      symbols_[variable.name] = variable.PlaceAfter(program_.shared_bytes);
    }
  }

  void Add(std::string_view text) {
    Instruction& instruction = program_.code.emplace_back();
    instruction.text = text;
    if (text.starts_with('@')) instruction.guard = ReadOperand(TakeWord(text).substr(1));
    const std::vector<std::string_view> words = Split(TakeWord(text), ".");
    for (const std::string_view word : std::span(words).subspan(1)) {
      ReadSuffix(word.substr(0, word.find(':')), instruction);  // As in shared::cta.
    }
    const bool is_warp_barrier = words[0] == "bar" && instruction.Has(k_warp);
    const Operation* const operation = FindOperation(is_warp_barrier ? "bar.warp" : words[0]);
    if (!operation) return;

    instruction.handler = operation->handler;
    instruction.flow = operation->flow;
    program_.has_floats |= instruction.type.is_float();
    program_.has_products |= operation->name == "mma";
    if (instruction.flow == Flow::kBranch) {
      instruction.target = labels_.at(text);
      return;
    }
    for (const std::string_view operand : SplitOperands(text)) {
      instruction.operands.push_back(ReadOperand(operand));
    }
  }

  Operand ReadOperand(std::string_view text) {
    Operand operand;
    operand.is_negated = text.starts_with('!');
    if (text.starts_with('[')) {
      const std::vector<std::string_view> terms = Split(text, "[]+");
      text = terms[0];
      if (terms.size() > 1) operand.offset = ParseNumber(terms[1]);
    }
    for (const std::string_view word : Split(text, "{},|!")) operand.parts.push_back(Part(word));
    return operand;
  }

  int Part(std::string_view word) {
    if (std::isdigit(word[0]) || word[0] == '-') return Constant(ParseNumber(word));
    for (const Symbols* const symbols : {&std::as_const(symbols_), &globals_}) {
      const auto found = symbols->find(word);
      if (found != symbols->end()) return Constant(found->second);
    }
    return registers_.emplace(word, registers_.size()).first->second;
  }

  int Constant(Word value) {
    const auto [entry, is_new] = constants_.emplace(value, -1 - std::ssize(constants_));
    if (is_new) program_.constants.emplace_back().fill(value);
    return entry->second;
  }

  const Source& source_;
  const Symbols& globals_;
  Program program_;
  Symbols symbols_;
  std::vector<Variable> shared_;
  std::vector<std::string_view> statements_;
  std::map<std::string_view, int> labels_, registers_;
  std::map<Word, int> constants_;
};

}  // namespace

Program Decode(const Source& source, const Symbols& globals) {
  return Decoder(source, globals).Decode();
}

}  // namespace simulator::ptx
