import java.nio.charset.StandardCharsets;
import java.util.*;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.*;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Makes a broker as strict as managed services are. A topic's or a token's form says which one it imitates. */
public class Managed implements CreateTopicPolicy, AuthenticateCallbackHandler {
    static final Set<String> SERVERLESS = Set.of(
        "cleanup.policy", "compression.type", "max.message.bytes", "message.timestamp.type", "retention.bytes",
        "retention.ms");
    static final Map<String, Long> CONFLUENT_LEAST = Map.of(
        "segment.bytes", 52_428_800L, "segment.ms", 14_400_000L, "max.compaction.lag.ms", 604_800_000L);

    public void validate(RequestMetadata topic) {
        topic.configs().forEach((key, value) -> {
            boolean refused = false;
            if (topic.topic().startsWith("serverless")) {
                refused = !SERVERLESS.contains(key);
            } else if (topic.topic().startsWith("confluent") && CONFLUENT_LEAST.containsKey(key)) {
                refused = Long.parseLong(value) < CONFLUENT_LEAST.get(key);
            } else if (topic.topic().startsWith("confluent")) {
                refused = key.equals("min.cleanable.dirty.ratio");
            }
            if (refused) throw new PolicyViolationException(key + " may not be " + value);
        });
    }

    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback login) {
                if (login.tokenValue().equals("confluent") || signedForMsk(login.tokenValue())) {
                    login.token(new Token(login.tokenValue()));
                } else {
                    login.error("invalid_token", null, null);
                }
            } else if (callback instanceof OAuthBearerExtensionsValidatorCallback login) {
                boolean named = "lkc-1".equals(login.inputExtensions().map().get("logicalCluster"));
                if (login.token().value().equals("confluent") && !named) login.error("logicalCluster", "is missing");
            }
        }
    }

    static boolean signedForMsk(String token) {
        String url = new String(Base64.getUrlDecoder().decode(token), StandardCharsets.UTF_8);
        return url.contains("kafka.cn-north-1.") && url.contains("X-Amz-Signature=");
    }

    record Token(String value) implements OAuthBearerToken {
        public Set<String> scope() { return Set.of(); }
        public long lifetimeMs() { return System.currentTimeMillis() + 3_600_000; }
        public String principalName() { return "admin"; }
        public Long startTimeMs() { return null; }
    }

    public void configure(Map<String, ?> settings) {}

    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}
}
