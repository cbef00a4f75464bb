import CGorgon
import Foundation

/// A failure of the runtime. Its message names the cause and the cure.
public struct GorgonError: LocalizedError, Sendable {
    /// The errors of `gorgon_status`.
    public enum Kind: Int, Sendable {
        case argument = 2, bundle, device, resources, context, busy, `internal`
    }

    public let kind: Kind
    public let message: String
    public var errorDescription: String? { message }
}

/// One turn of a conversation.
public struct Message: Sendable {
    public var role: String
    public var content: String

    public init(role: String, content: String) {
        self.role = role
        self.content = content
    }

    public static func system(_ content: String) -> Message { Message(role: "system", content: content) }
    public static func user(_ content: String) -> Message { Message(role: "user", content: content) }
    public static func assistant(_ content: String) -> Message { Message(role: "assistant", content: content) }
}

/// The options of one answer. One that is nil comes from the model's generation config, or is neutral.
public struct Options: Sendable {
    public var maxTokens: Int?
    /// 0 is greedy.
    public var temperature: Float?
    public var seed: UInt64?
    /// Strings that end the answer, and are left out of it.
    public var stop: [String]
    public var topK: Int?
    public var topP: Float?
    public var minP: Float?
    public var repetitionPenalty: Float?
    public var presencePenalty: Float?
    public var frequencyPenalty: Float?
    public var logitBias: [Int32: Float] = [:]
    public var ignoreEos = false

    public init(maxTokens: Int? = nil, temperature: Float? = nil, seed: UInt64? = nil, stop: [String] = []) {
        self.maxTokens = maxTokens
        self.temperature = temperature
        self.seed = seed
        self.stop = stop
    }

    func withNative(defaults: gorgon_options, _ body: (UnsafePointer<gorgon_options>) throws -> Void) throws {
        var native = defaults
        native.max_tokens = Int32(clamping: maxTokens ?? 0)
        native.temperature = temperature ?? defaults.temperature
        native.top_k = topK.map { Int32(clamping: $0) } ?? defaults.top_k
        native.top_p = topP ?? defaults.top_p
        native.min_p = minP ?? defaults.min_p
        native.repetition_penalty = repetitionPenalty ?? defaults.repetition_penalty
        native.presence_penalty = presencePenalty ?? defaults.presence_penalty
        native.frequency_penalty = frequencyPenalty ?? defaults.frequency_penalty
        native.seed = seed ?? 0
        native.has_seed = seed == nil ? 0 : 1
        native.ignore_eos = ignoreEos ? 1 : 0
        let biases = logitBias.map { gorgon_bias(token: $0.key, value: $0.value) }
        try withCStrings(stop) { strings in
            try strings.withUnsafeBufferPointer { stop in
                try biases.withUnsafeBufferPointer { biases in
                    native.stop = stop.baseAddress
                    native.stop_count = stop.count
                    native.logit_bias = biases.baseAddress
                    native.logit_bias_count = biases.count
                    try body(&native)
                }
            }
        }
    }
}

/// One step's part of the answer. Its text is whole characters, and may lag behind the tokens or be empty.
public struct Delta: Sendable {
    /// The values of `gorgon_finish`.
    public enum Finish: Int, Sendable {
        case stop = 1, length
    }

    public let text: String
    public let tokens: [Int32]
    /// Set in the last delta.
    public let finish: Finish?
}

/// Of a session's latest call.
public struct Statistics: Sendable {
    public let prefillSeconds: Double
    public let decodeSeconds: Double
    public let promptTokens: Int
    /// Those of the prompt whose state was kept from an earlier call.
    public let cachedTokens: Int
    public let generatedTokens: Int
    /// Passes of the model after the first token.
    public let steps: Int
}

/// Must run on the thread that made the call, since each has its own last error.
func check(_ status: gorgon_status) throws {
    if status != GORGON_OK && status != GORGON_CANCELLED {
        let kind = GorgonError.Kind(rawValue: Int(status.rawValue)) ?? .internal
        throw GorgonError(kind: kind, message: String(cString: gorgon_last_error()))
    }
}

func withCStrings(_ strings: [String], _ body: ([UnsafePointer<CChar>?]) throws -> Void) throws {
    if strings.contains(where: { $0.utf8.contains(0) }) {
        throw GorgonError(kind: .argument, message: "the text holds U+0000; remove it")
    }
    let copies: [UnsafeMutablePointer<CChar>?] = strings.map { strdup($0) }
    defer { copies.forEach { free($0) } }
    try body(copies.map { UnsafePointer($0) })
}

func decode(_ text: UnsafePointer<CChar>?, count: Int) -> String {
    String(decoding: UnsafeRawBufferPointer(start: text, count: count), as: UTF8.self)
}
