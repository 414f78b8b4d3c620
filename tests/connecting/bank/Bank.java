import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayOutputStream;
import java.io.File;
import java.io.FileReader;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.Future;
import org.apache.avro.Schema;
import org.apache.avro.file.DataFileReader;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.io.EncoderFactory;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * A bank's side of the bus, on Apache's own Kafka and Avro libraries.
 *
 * <p>PROPERTIES REGISTRY send TOPIC PAYMENTS.avro, or PROPERTIES REGISTRY read TOPIC READER.avsc COUNT
 */
public class Bank {
  private static final ObjectMapper JSON = new ObjectMapper();

  public static void main(String[] arguments) throws Exception {
    var properties = new Properties();
    properties.load(new FileReader(arguments[0]));
    if (arguments[2].equals("send")) {
      send(properties, arguments[1], arguments[3], new File(arguments[4]));
    } else {
      var schema = new Schema.Parser().parse(new File(arguments[4]));
      read(properties, arguments[1], arguments[3], schema, Integer.parseInt(arguments[5]));
    }
  }

  private static void send(Properties properties, String registry, String topic, File file) throws Exception {
    try (var payments = new DataFileReader<GenericRecord>(file, new GenericDatumReader<>());
        var producer = new KafkaProducer<>(properties, new StringSerializer(), new ByteArraySerializer())) {
      var body = JSON.writeValueAsString(Map.of("schema", payments.getSchema().toString()));
      var request = to(registry + "/subjects/" + topic + "-value/versions");
      int id = answer(request.POST(HttpRequest.BodyPublishers.ofString(body))).get("id").asInt();
      var writer = new GenericDatumWriter<GenericRecord>(payments.getSchema());
      List<Future<?>> sent = new ArrayList<>();
      for (var payment : payments) {
        var value = new ByteArrayOutputStream();
        value.write(ByteBuffer.allocate(5).put((byte) 0).putInt(id).array());
        writer.write(payment, EncoderFactory.get().directBinaryEncoder(value, null));
        var number = ((GenericRecord) payment.get("card")).get("pan").toString();
        sent.add(producer.send(new ProducerRecord<>(topic, number, value.toByteArray())));
      }
      for (var each : sent) {
        each.get();
      }
    }
  }

  private static void read(Properties properties, String registry, String topic, Schema ours, int count)
      throws Exception {
    properties.putAll(Map.of("group.id", topic, "isolation.level", "read_committed", "auto.offset.reset", "earliest"));
    var writers = new HashMap<Integer, Schema>();
    try (var consumer = new KafkaConsumer<>(properties, new StringDeserializer(), new ByteArrayDeserializer())) {
      consumer.subscribe(List.of(topic));
      while (count > 0) {
        for (var record : consumer.poll(Duration.ofSeconds(1))) {
          var value = record.value();
          int id = ByteBuffer.wrap(value).getInt(1);
          if (!writers.containsKey(id)) {
            var text = answer(to(registry + "/schemas/ids/" + id)).get("schema").asText();
            writers.put(id, new Schema.Parser().parse(text));
          }
          var decoder = DecoderFactory.get().binaryDecoder(value, 5, value.length - 5, null);
          System.out.println(new GenericDatumReader<GenericRecord>(writers.get(id), ours).read(null, decoder));
          count--;
        }
      }
    }
  }

  private static HttpRequest.Builder to(String url) {
    return HttpRequest.newBuilder(URI.create(url)).header("Content-Type", "application/vnd.schemaregistry.v1+json");
  }

  private static JsonNode answer(HttpRequest.Builder request) throws Exception {
    var client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
    return JSON.readTree(client.send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
  }
}
